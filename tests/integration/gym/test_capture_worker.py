"""The gateway as the capture worker of NeMo Gym's own model server, on the real vLLM with the plug-in."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Barrier

import httpx
import pytest
from nemo_gym.token_id_capture.staging.rebuild import verify_and_linearize
from nemo_gym.token_id_capture.staging.records import RolloutManifest, RolloutReceipt

from prefix_ledger.gc import collect
from prefix_ledger.integrations.gym import CaptureLedger, StagingSource
from tests.support.engines.vllm_server import Vllm
from tests.support.processes import ROOT, free_port, run, spawn, spawn_cli, wait_until
from tests.support.services.gateway import Gateway
from tests.support.services.valve import Valve
from tests.support.tools import tool

pytestmark = pytest.mark.isolated

# Like Qwen's, it closes each turn with the model's last token, and drops the reasoning of earlier answers.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '<|answer|>' if messages[-1].content == 'hi' }}{% endif %}"
)
QUESTIONS, LONGEST = ["hi", "go on", "and on"], 40


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    # Gym's environment has no torch.
    writing = "import pathlib; from tests.support.engines.scripted_model import write_scripted_model; "
    writing += f"write_scripted_model(pathlib.Path('{folder}'))"
    assert run(tool("vllm").with_name("python"), "-c", writing, cwd=ROOT).returncode == 0
    (folder / "template").write_text(TEMPLATE)
    options = "--served-model-name=tiny", f"--chat-template={folder}/template"
    with Vllm(folder, folder / "log", *options, plugin=True) as server:
        yield server


class Shard:
    """A model server of Gym's and its gateway, which are told nothing but their settings."""

    def __init__(self, name, url, folder, endpoint, stack):
        self.name, self._port, self._log = name, free_port(), folder / f"gym-{name}.log"
        self.gateway = stack.enter_context(Gateway(url, folder, "--shard", name, "--endpoint", endpoint, starts=False))
        self._gym = stack.enter_context(ExitStack())

    def start_gym(self):
        capture = {"enabled": True, "external_staging": True, "rebuild_response": False}
        capture["lineage_store"] = "prefix_ledger.integrations.gym:CaptureLedger"
        capture["lineage_store_kwargs"] = {"run": "job", "shard": self.name}
        env = {"OPENAI_BASE_URL": f"{self.gateway.url}/v1", "PREFIX_LEDGER_URL": self.gateway.database}
        env["NEMO_GYM_TOKEN_CAPTURE_CONTROL_TOKEN"] = "control"
        command = "-m", "tests.support.services.gym_model_server", self._port, json.dumps({"token_id_capture": capture})
        output = {"stdout": self._gym.enter_context(self._log.open("a")), "stderr": subprocess.STDOUT}
        self._process = self._gym.enter_context(spawn(sys.executable, *command, env=env, cwd=ROOT, **output))

    def is_up(self):
        assert self._process.poll() is None, self._log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self._port}/docs")

    def kill(self):
        self.gateway.kill()
        self._gym.close()

    def ask(self, rollout_id, route, body):
        address = f"http://127.0.0.1:{self._port}/ng-rollout/{rollout_id}/training-token-capture/v1/{route}"
        response = httpx.post(address, json=body, timeout=300)
        assert response.status_code == 200, (response.text, self._log.read_text()[-3000:])
        return response.json()

    def play(self, rollout_id, penalty, after_first_turn=lambda: None):
        """An agent's conversation. The penalty makes each token depend on all the earlier ones of its answer."""
        items = []
        settings = {"temperature": 0, "max_output_tokens": LONGEST}
        settings["metadata"] = {"extra_body": json.dumps({"frequency_penalty": penalty})}
        for question in QUESTIONS:
            items.append({"role": "user", "content": question})
            items += self.ask(rollout_id, "responses", {"input": items, **settings})["output"]
            if question == QUESTIONS[0]:
                after_first_turn()


def start(shards, version, forward=False):
    """In the order that the guide gives."""
    first, *others = shards
    first.gateway.start().ask("/ledger/restart", {"weight_version": version, "forward": forward})
    for shard in others:
        shard.gateway.start().ask("/ledger/weights", {"weight_version": version})
    for shard in shards:
        shard.start_gym()
    for shard in shards:
        wait_until(shard.is_up, timeout=300, interval=0.2)


def records_of(url, rollout_id):
    async def read():
        calls = CaptureLedger("job", url=url)
        try:
            return RolloutManifest.model_validate(await calls.manifest(rollout_id))
        finally:
            await calls.close()

    manifest = asyncio.run(read())
    assert manifest.failures == []
    return manifest.records


def row_of(url, rollout_id, last=-1):
    records = records_of(url, rollout_id)
    terminal = {"terminal_model_call_id": records[last].model_call_id, "terminal_selection": "declared"}
    with StagingSource("job", url=url) as source:
        snapshots = source.fetch([record.staging_key for record in records])
    row = verify_and_linearize(RolloutReceipt(rollout_id=rollout_id, manifest=records, **terminal), snapshots)
    return row.token_ids, row.token_mask, row.logprobs, row.weight_versions


def test_two_shards_are_killed_after_a_checkpoint_and_again_after_its_successor(vllm, url, sql, ledger, tmp_path):
    with ExitStack() as stack:
        threads, valve = stack.enter_context(ThreadPoolExecutor(4)), stack.enter_context(Valve(vllm.url))
        shards = [Shard(name, url, tmp_path, valve.url, stack) for name in "ab"]
        rollouts = {f"r{number}": (shards[number % 2], 0.1 + number / 10) for number in range(4)}

        def dispatch(name, stall=False):
            """With `stall`, each rollout finishes its first turn, and then gets only some more tokens of its second."""
            together = Barrier(4, lambda: valve.cuts.extend([("stall", 15)] * 4 * stall), timeout=300)
            return [
                threads.submit(on.play, name.format(r), penalty, together.wait) for r, (on, penalty) in rollouts.items()
            ]

        def checkpoint_and_kill(in_flight, stalled):
            wait_until(lambda: len(valve.stopped_at) == stalled or any(each.done() for each in in_flight))
            assert not any(each.done() and (each.result() or True) for each in in_flight)
            shards[0].gateway.wait_for_durable(sum(valve.stopped_at))
            number = shards[1].gateway.ask("/ledger/saved", {"weight_version": 0})["checkpoint"]
            fragments = (
                "SELECT shard, calls FROM ledger.fragments WHERE checkpoint = %s AND checkpoint_state = 'committed'"
            )
            assert sorted(sql.execute(fragments, [number]).fetchall()) == [("a", 2), ("b", 2)]
            for older in ledger.attach("job").checkpoints()[:-1]:
                older.release()
            collect(url)
            for each in (*shards, vllm):
                each.kill()
            assert all(each.exception() for each in in_flight)
            vllm.start()
            start(shards, 0)

        start(shards, 0)
        stack.enter_context(spawn_cli("gc", f"--url={url}", "--watch", "--interval=0.5"))
        for each in dispatch("unbroken-{}"):
            each.result()
        unbroken, valve.tokens, tokens = [row_of(url, f"unbroken-{r}") for r in rollouts], 0, valve.tokens
        assert len({tuple(row[0]) for row in unbroken}) == 4 and sum(sum(row[1]) for row in unbroken) == tokens
        ledger.attach("job").retire([f"unbroken-{r}" for r in rollouts])

        checkpoint_and_kill(dispatch("{}", stall=True), stalled=4)
        checkpoint_and_kill(dispatch("{}-a1", stall=True), stalled=8)
        assert sum(valve.stopped_at[:4]) and sum(valve.stopped_at[4:])
        for each in dispatch("{}-a2"):
            each.result()
        assert [row_of(url, f"{r}-a2") for r in rollouts] == unbroken
        assert valve.tokens == tokens

        (job := ledger.attach("job")).retire(list(rollouts))
        shards[0].gateway.ask("/ledger/saved", {"weight_version": 0})
        for older in job.checkpoints()[:-1]:
            older.release()
        wait_until(lambda: not any((tmp_path / "store/job/.packs").iterdir()), timeout=60)


def test_each_call_gets_its_own_prompt_and_sample_through_retries_and_crashes(vllm, url, tmp_path):
    with ExitStack() as stack:
        start([shard := Shard("a", url, tmp_path, vllm.url, stack)], 3)

        # A later turn begins with the model's own tokens, whether it ended its answer or was cut off.
        shard.play("turns", 0.5)
        ids, mask, _, versions = row_of(url, "turns")
        text = httpx.post(
            f"{vllm.url}/detokenize", json={"tokens": [t for t, m in zip(ids, mask, strict=True) if not m]}
        )
        asked = (
            "user: hi<|end|>\nassistant:<|answer|>",
            "\nuser: go on<|end|>\nassistant:",
            "<|end|>\nuser: and on<|end|>\nassistant:",
        )
        assert (text.json()["prompt"], versions) == ("".join(asked), [3, 3, 3])

        def draw(rollout_id):
            body = {"messages": [{"role": "user", "content": "anything"}], "max_tokens": LONGEST}
            return shard.ask(rollout_id, "chat/completions", body)["choices"][0]["message"]["content"]

        # The same question is a new sample each time, within an attempt and in a retry that no crash caused.
        with ThreadPoolExecutor() as threads:
            drawn = [*threads.map(draw, ["same"] * 2), draw("same")]
        retried = [draw("same-a1"), draw("same-a1")]
        assert len({*drawn, *retried}) == 5 and len(records_of(url, "same-a1")) == 2

        # After a crash the next attempt gets them again, under the weights that made them, and then new ones.
        shard.gateway.ask("/ledger/weights", {"weight_version": 4})
        shard.gateway.kill()
        shard.gateway.start()
        assert draw("same-a2") == retried[0]
        shard.gateway.kill()
        shard.gateway.start()
        assert [draw("same-a2") for _ in range(2)] == [retried[1], drawn[2]]
        assert draw("same-a2") not in drawn + retried
        assert [record.weight_version for record in records_of(url, "same-a2")] == [3, 3, 3, 4]

        # Going forward keeps what came after the last save too.
        shard.gateway.ask("/ledger/saved", {"weight_version": 4})
        later = draw("later")
        shard.kill()
        start([shard], 4, forward=True)
        assert (draw("later-a1"), len(records_of(url, "later-a1"))) == (later, 1)

        body = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}]}
        admission = {"rollout_id": "r", "model_call_id": "c", "mode": "text"}
        for changes, cause in [
            ({"ng_capture": {"mode": "text"}}, "not an admission"),
            ({"ng_capture": admission, "stream": True}, "not streamed"),
            ({"ng_capture": admission | {"rollout_id": "weights.1.9"}}, "gateway's own records"),
        ]:
            response = shard.gateway.post("/v1/chat/completions", body | changes)
            assert response.status_code == 400 and cause in response.text
