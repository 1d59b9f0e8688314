"""Gym's own code gets the same from the ledger as from its FileLineageStore."""

import asyncio
import pickle
import random
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import httpx
import numpy as np
import pytest
from fastapi import FastAPI
from nemo_gym.base_responses_api_model import ModelCallCaptureConfig, install_model_call_capture
from nemo_gym.token_id_capture import protocols
from nemo_gym.token_id_capture.staging import protocols as staging
from nemo_gym.token_id_capture.staging.conformance import assert_golden_vectors, load_golden_vectors
from nemo_gym.token_id_capture.staging.digest import compute_extras_digest, compute_staging_digest
from nemo_gym.token_id_capture.staging.records import StagedCallRecord

from prefix_ledger import errors
from prefix_ledger.integrations.gym import CaptureLedger, rollout_name
from tests.support import processes
from tests.support.services.gym_server import (
    ModelServer,
    assistant,
    commit,
    die_after_staging,
    staged,
    turn_in_this_process,
    user,
)

SPAWN = get_context("spawn")


@pytest.fixture
def files(tmp_path):
    return ModelServer.on_files(tmp_path / "lineage")


def test_the_base_install_and_gym_agree_on_versions():
    checked = processes.run(sys.executable, "-m", "pip", "check", "--disable-pip-version-check")
    assert checked.returncode == 0, checked.stdout


def test_the_endpoints_are_gyms_protocols_and_can_be_pickled(server):
    assert isinstance(server.calls, protocols.CaptureLedger)
    assert isinstance(server.sink, staging.StagingSink)
    assert isinstance(server.source, staging.StagingSource)
    copy = pickle.loads(pickle.dumps(server))
    copy.play("r", ["c0", "c1"])
    copy.close()
    assert server.rebuilt("r").model_call_ids == ["c0", "c1"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"token_mask_delta": [1.0, 0.0], "generation_log_probs_delta": [-0.1, 0.0]},
        {"token_mask_delta": [0.0, 0.0], "generation_log_probs_delta": [0.0, 0.0]},
        {"token_mask_delta": [-0.0, 1.0], "generation_log_probs_delta": [-0.0, -0.0]},
        {"token_ids_delta": [0, 2**32 - 1]},
    ],
)
def test_the_golden_call_and_its_odd_relatives_come_back_bit_for_bit(server, changes):
    assert_golden_vectors()
    golden = load_golden_vectors()
    fields = {**golden["staged_call"], **changes}
    digest = compute_staging_digest(**fields) if changes else golden["staged_call_digest"]
    record = StagedCallRecord(**fields, digest=digest, extras=golden["extras"])
    key = server.sink.stage(record).staging_key
    (snapshot,), (beside,) = server.source.fetch([key]), server.source.fetch_extras([key])
    assert snapshot.model_dump_json() == record.model_dump_json(exclude={"extras"})
    assert compute_extras_digest(beside.extras) == golden["extras_digest"]


def test_attachments_are_kept_or_the_call_is_refused(server):
    pixels = np.arange(30, dtype=np.float16).reshape(2, 3, 5).T
    given = {"pixels": pixels, "raw": b"\x00\x01\x02", "none": np.empty((0, 4))}
    assert server.sink.stage(staged("r", "c0"), attachments=given).ok
    assert server.sink.stage(staged("r", "c1")).ok
    plain, (extras, kept) = server.source.fetch_extras(["r/c1", "r/c0"])
    assert (plain, extras, kept["raw"], kept["none"].shape) == ((None, {}), None, given["raw"], (0, 4))
    np.testing.assert_array_equal(kept["pixels"], pixels, strict=True)
    assert "conflicting" in server.sink.stage(staged("r", "c0"), attachments={"raw": b"other"}).error
    assert "'thing' must be bytes" in server.sink.stage(staged("r", "c2"), attachments={"thing": object()}).error
    with pytest.raises(errors.PayloadMissing) as raised:
        server.source.fetch(["r/c0", "r/c2"])
    assert raised.value.details == {"keys": ["r/c2"]}


def test_two_processes_take_turns_at_rollouts_and_their_retries(url, server, files):
    pids = set()
    with ProcessPoolExecutor(1, SPAWN) as one, ProcessPoolExecutor(1, SPAWN) as other:
        for rollout_id, turns in [("0-0", 2), ("0-1", 3), ("0-0-a1", 1), ("0-0-a3", 4)]:
            history = []
            for turn in range(turns):
                call = f"{rollout_id}.{turn}"
                expected = files.turn(rollout_id, call, history)
                pid, history = (
                    (one, other)[turn % 2].submit(turn_in_this_process, url, rollout_id, call, history).result()
                )
                pids.add(pid)
                assert history == expected
            assert server.manifest(rollout_id) == files.manifest(rollout_id)
            assert server.rebuilt(rollout_id) == files.rebuilt(rollout_id)
            assert len(server.rebuilt(rollout_id).token_ids) == 12 * turns
    assert len(pids) == 2


def test_a_call_that_was_staged_and_never_recorded_is_in_no_manifest(url, server, files, sql):
    history = server.play("r", ["c0"])
    dying = SPAWN.Process(target=die_after_staging, args=(url, "r", "lost", history))
    dying.start()
    dying.join()
    assert dying.exitcode == -signal.SIGKILL
    assert sql.execute("SELECT state FROM ledger.calls WHERE call LIKE '%/lost'").fetchall() == [("sealed",)] * 2
    server.play("r", ["c1"], history)
    files.play("r", ["c0", "c1"])
    assert (server.manifest("r"), server.rebuilt("r")) == (files.manifest("r"), files.rebuilt("r"))


def test_an_edited_history_poisons_the_rollout_in_both(server, files):
    for each in (server, files):
        question, answer = each.play("r", ["c0"])
        each.play("r", ["c1"], [user("another question"), answer])
        each.play("r", ["c2"], [question, assistant("another answer")])
    assert server.manifest("r") == files.manifest("r")
    assert [failure["model_call_id"] for failure in server.manifest("r")["failures"]] == ["c1", "c2"]


def test_random_repeats_conflicts_and_failures_get_the_same_answers(connect, files):
    draws, ours, seen = random.Random(6), [connect().calls, connect().calls], set()

    async def outcome(calls, method, *arguments):
        try:
            return await getattr(calls, method)(*arguments)
        except ValueError:
            return "refused"

    async def compare():
        for _ in range(250):
            rollout_id = draws.choice(["a", "b-a2", "c_d", "c-a0", "e.f", "g", "h", "not/valid", ""])
            call, asked, said = draws.choice(["c", "c/d", "c%", "é"]), draws.choice("ab"), draws.choice("xy")
            version = {"fingerprint_version": 0} if draws.random() < 0.1 else {}
            record = ("record", commit(rollout_id or "..", call, asked=asked, said=said, **version))
            resolve = ("resolve", rollout_id, [user(asked), assistant(said), user("next")])
            failure = ("record_failure", rollout_id, call, draws.choice(["one", "two"]))
            step = draws.choice([record, record, resolve, resolve, failure, ("manifest", rollout_id)])
            for each in (step, ("has_rows", rollout_id)):
                answer = await outcome(draws.choice(ours), *each)
                assert answer == await outcome(files.calls, *each), each
                seen.add((each[0], "refused" if answer == "refused" else getattr(answer, "status", None)))

    asyncio.run(compare())
    assert seen >= {("record", None), ("record", "refused"), ("resolve", "resolved"), ("resolve", "unresolved")}
    assert asyncio.run(ours[0].resolve("a", [user("a")])) == asyncio.run(files.calls.resolve("a", [user("a")]))


def test_gyms_settings_name_the_ledger_and_its_middleware_serves_from_it(url, server, monkeypatch):
    monkeypatch.setenv("NEMO_GYM_TOKEN_CAPTURE_CONTROL_TOKEN", "bearer")
    settings = {
        "enabled": True,
        "external_staging": True,
        "rebuild_response": False,
        "lineage_store": "prefix_ledger.integrations.gym:CaptureLedger",
        "lineage_store_kwargs": {"run": "job", "url": url, "launch": 1},
    }
    app = FastAPI()

    @app.post("/v1/chat/completions")
    async def chat(body: dict):
        return await server.respond(body["messages"])

    config = {"token_id_capture": settings}
    install_model_call_capture(app, ModelCallCaptureConfig(), global_config_dict=config, num_workers=2)

    async def converse():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gym")
        async with app.router.lifespan_context(app), client:
            messages = []
            for question in "abc":
                messages.append(user(question))
                path = "/ng-rollout/3-1-a1/training-token-capture/v1/chat/completions"
                messages.append((await client.post(path, json={"messages": messages})).json()["choices"][0]["message"])
            path = "/training-token-capture/control/rollouts/3-1-a1/manifest"
            return (await client.get(path, headers={"Authorization": "Bearer bearer"})).json()

    manifest = asyncio.run(converse())
    assert (manifest, manifest["failures"]) == (server.manifest("3-1-a1"), [])
    assert len(server.rebuilt("3-1-a1").model_call_ids) == 3
    assert "ray" not in sys.modules


def test_wrong_settings_fail_at_start(url, run):
    with pytest.raises(errors.UnknownRun):
        CaptureLedger("jbo", url=url)
    with pytest.raises(errors.StaleLaunch):
        CaptureLedger("job", url=url, launch=2)


def test_only_gyms_own_suffix_marks_an_attempt():
    names = {"7-2": "7-2", "7-2-a12": "7-2", "x-a0": "x-a0", "x-a01": "x-a01", "x-a1-a2": "x-a1", "-a1": "-a1"}
    assert {rollout_id: rollout_name(rollout_id) for rollout_id in names} == names
