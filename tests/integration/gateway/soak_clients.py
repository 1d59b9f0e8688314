"""Clients that we did not write, on the real vLLM, killed in mid-episode. `make test-clients` runs this."""

import json
import re
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.engines.scripted_model import write_scripted_model
from tests.support.engines.vllm_server import Vllm
from tests.support.processes import ROOT, run, spawn_cli, wait_until
from tests.support.services.valve import Valve
from tests.support.tools import tool

pytestmark = pytest.mark.isolated

PROGRAMS = ROOT / "tests/support/clients"
CLIENTS = [[name, *how] for name in ("openai_agents", "pydantic_ai", "anthropic") for how in ([], ["stream"])]
OUTPUTS = """
import json, sys
from inspect_ai.log import list_eval_logs, read_eval_log
log = read_eval_log(max(list_eval_logs(sys.argv[1]), key=lambda each: each.name))
turns = ([m for m in each.messages if m.role == "assistant"] for each in log.samples)
print(json.dumps([log.status, [[m.text or m.content[0].reasoning for m in each] for each in turns]]))
"""


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    parsers = "--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"
    with Vllm(write_scripted_model(folder / "tiny"), folder / "log", "--served-model-name=tiny", *parsers) as server:
        yield server


@pytest.fixture
def valve(vllm, stack):
    return stack.enter_context(Valve(vllm.url))


@pytest.fixture
def served(url, valve, tmp_path):
    """Runs a command under a gateway with the default options. Leaving the block kills both."""
    env = {"HOLD": tmp_path / "hold", "HOME": tmp_path, "PYTHONPATH": PROGRAMS, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    env |= dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"])
    options = [
        "serve",
        "--run=job",
        "--port=8100",
        f"--url={url}",
        f"--store={tmp_path}/store",
        "--endpoint",
        valve.url,
    ]

    @contextmanager
    def start(*command):
        with spawn_cli(*options, "--", *command, env=env, cwd=tmp_path, stdout=subprocess.PIPE) as process:
            yield process

    return start


def until(process, condition):
    wait_until(lambda: process.poll() is not None or condition(), timeout=200)
    assert process.poll() is None, process.stdout.read()


def to_the_end(served, *command):
    with served(*command) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    return output


def inspect(*arguments, hook=True):
    without = [] if hook else ["env", "-u", "PREFIX_LEDGER_SERVE_RUN"]
    return [*without, tool("agents").with_name("inspect"), *arguments, "--model=openai/tiny", "--log-dir=logs"]


def logged(tmp_path):
    status, samples = json.loads(run(tool("agents"), "-c", OUTPUTS, tmp_path / "logs").stdout)
    assert status == "success"
    return samples


@pytest.mark.parametrize("client", [*CLIENTS, ["inspect"]], ids="-".join)
def test_an_agent_that_is_killed_in_its_third_turn_generates_only_the_rest(served, valve, sql, tmp_path, client):
    command = [tool("agents"), PROGRAMS / "agent.py", *client]
    if client == ["inspect"]:
        (tmp_path / "tasks.py").write_text((PROGRAMS / "inspect_tasks.py").read_text())
        command = inspect("eval-set", "tasks.py@agent", hook=False)
    valve.topic, valve.holds_turn = b"weather", 3  # Inspect also asks a question of its own at each start
    with served(*command) as process:
        until(
            process,
            lambda: len(valve.turns) == 3 and sql.execute("SELECT FROM ledger.rollouts WHERE NOT complete").fetchall(),
        )
    output = to_the_end(served, *command)

    assert "The sea is 海" in (logged(tmp_path)[0][-1] if client == ["inspect"] else output)
    assert {route for route, _ in valve.turns} == {"/v1/messages" if "anthropic" in client else "/v1/responses"}
    held, again, last = (re.findall(r'"(?:call_id|tool_use_id)":"(.*?)"', body) for _, body in valve.turns[2:])
    assert (len(set(held)), again, last[: len(held)], len(set(last))) == (2, held, held, 3)


@pytest.mark.parametrize("hook", [False, True])
def test_inspect_gets_twelve_distinct_samples_and_with_the_hook_keeps_a_turn_too(served, tmp_path, hook):
    (hold := tmp_path / "hold").touch()
    (tmp_path / "tasks.py").write_text((PROGRAMS / "inspect_tasks.py").read_text())
    options = "--epochs=6", "--max-tokens=16", "--max-samples=1", "--log-buffer=1"
    command = inspect("eval-set", "tasks.py@epochs", *options, hook=hook)
    with served(*command) as process:
        until(process, hold.read_text)
    interrupted = hold.read_text()
    hold.unlink()
    to_the_end(served, *command)
    firsts = [first for first, _ in logged(tmp_path)]
    assert (len(firsts), len(set(firsts)), interrupted in firsts) == (12, 12, hook)


@pytest.mark.parametrize("is_named", [False, True])
def test_verifiers_gets_distinct_samples_and_with_names_keeps_a_turn_too(served, valve, tmp_path, is_named):
    (hold := tmp_path / "hold").touch()
    python = tool("verifiers")
    command = [python, "-m", "prefix_ledger.integrations.verifiers_eval"] if is_named else [python.with_name("vf-eval")]
    command += ["two-turns", "-m", "tiny", "-r", "5", "-c", "1", "--no-push", "--run.name", "job"]
    command += ["--client.base-url", "http://127.0.0.1:8100/v1", "--client.api-key-var", "OPENAI_API_KEY"]
    command += ["--env.agent.runtime.type", "subprocess", "--sampling.max-tokens", "16"]
    traces = tmp_path / "outputs/job/traces.jsonl"
    with served(*command) as process:
        until(process, lambda: hold.read_text() and len(traces.read_text().splitlines()) == 2)
    interrupted = hold.read_text()
    hold.unlink()
    to_the_end(served, *command, "--resume")
    firsts = [re.search(r'"((?: ?w\d+){8,})"', line)[1] for line in traces.read_text().splitlines()]
    assert (len(firsts), len(set(firsts)), interrupted in firsts) == (5, 5, is_named)
    assert len(valve.turns) == 10 + (not is_named)
