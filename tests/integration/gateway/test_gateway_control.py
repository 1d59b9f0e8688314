"""A trainer's control routes, and what bounds the store."""

import pytest

from prefix_ledger import Ledger
from tests.support.engines.stand_in_vllm import COMPLETIONS
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

BODY = {"prompt": "Once", "max_tokens": 30, "return_token_ids": True}
PROTECTED = "SELECT count(*) FROM ledger.protection WHERE state = 'protected'"


def sample(gateway, **headers):
    return gateway.ask(COMPLETIONS, BODY, **headers)["choices"][0]


def tell(gateway, what, version, **more):
    return gateway.ask(f"/ledger/{what}", {"weight_version": version, **more})


def steps(gateway, versions):
    samples = []
    for version in versions:
        tell(gateway, "weights", version)
        samples += [sample(gateway), sample(gateway), sample(gateway, Idempotency_Key=str(version))]
    return samples


def test_a_trainer_goes_forward_from_its_save_or_rolls_back_to_it(gateway, engine):
    tell(gateway, "restart", 0)
    steps(gateway, [0, 1])
    tell(gateway, "saved", 2)
    assert gateway.query(PROTECTED) == [(0,)]
    first, generated = steps(gateway, [2, 3]), engine.generated
    assert first[-1]["weight_versions"] == [{"version": "3", "start": 0, "end": 30}]

    for _ in range(2):
        assert tell(gateway, "restart", 2, forward=True)["forward"] is True
        assert (steps(gateway, [2, 3]), engine.generated) == (first, generated)

    assert tell(gateway, "restart", 2)["forward"] is False
    assert not [each for each in steps(gateway, [2, 3]) if each in first]
    assert gateway.query("SELECT * FROM ledger.violations") == []


def test_a_trainer_goes_forward_before_its_first_save(gateway):
    first = steps(gateway, [5, 6])
    assert tell(gateway, "restart", 5, forward=True)["forward"] is True
    assert steps(gateway, [5, 6]) == first


@pytest.mark.parametrize("departure", ["asks another", "asks more", "asks less", "asks another with its key"])
def test_a_trainer_that_learns_from_other_answers_gets_none_of_its_abandoned_weights(gateway, departure):
    tell(gateway, "restart", 0)
    first = steps(gateway, [0, 1, 2])
    tell(gateway, "restart", 0, forward=True)
    assert steps(gateway, [0]) == first[:3]
    tell(gateway, "weights", 1)
    sample(gateway)
    if departure == "asks another with its key":
        gateway.ask(COMPLETIONS, {**BODY, "prompt": "other"}, Idempotency_Key="1")
    else:
        sample(gateway, Idempotency_Key="1")
    if departure in ("asks more", "asks another with its key"):
        sample(gateway)
    if departure in ("asks another", "asks more"):
        gateway.ask(COMPLETIONS, {**BODY, "prompt": "other"})
    second = steps(gateway, [2])
    assert not [each for each in second if each in first]
    assert "ends its redo" in gateway.log.read_text()

    tell(gateway, "restart", 2, forward=True)
    assert steps(gateway, [2]) == second
    assert gateway.query("SELECT * FROM ledger.violations") == []


def test_what_a_trainer_leaves_out_on_one_gateway_ends_the_redo_on_another(gateway, serve, engine):
    other = serve("--endpoint", engine.url, "--shard", "second")
    tell(gateway, "saved", 0)
    steps(other, [0])
    first = steps(gateway, [0, 1])
    tell(gateway, "restart", 0, forward=True)
    wait_until(lambda: gateway.query("SELECT FROM ledger.events WHERE type = 'join' AND launch = 2 OFFSET 1"))
    assert steps(gateway, [0]) == first[:3]
    tell(gateway, "weights", 1)
    tell(other, "weights", 1)
    assert not [each for each in steps(gateway, [1]) if each in first]


def test_a_trainer_that_died_before_it_could_report_a_save_may_load_either_weights(gateway):
    tell(gateway, "saved", 2)
    first = steps(gateway, [2, 3, 4])
    assert tell(gateway, "restart", 2, forward=True)["forward"] is True
    assert steps(gateway, [2, 3, 4]) == first
    assert tell(gateway, "restart", 4, forward=True)["forward"] is True
    assert steps(gateway, [4]) == first[6:]
    assert tell(gateway, "restart", 4, forward=True)["forward"] is True
    assert steps(gateway, [4]) == first[6:]
    assert tell(gateway, "restart", 5, forward=True)["forward"] is False  # weights that the server never had
    assert steps(gateway, [5])[0]["weight_versions"][0]["version"] == "5"
    assert gateway.query("SELECT * FROM ledger.violations") == []


def test_a_key_that_each_save_frees_costs_the_same_events_and_gets_a_new_draw(serve):
    gateway, costs, texts = serve("--model", "synthetic"), [], set()
    count = "SELECT count(*) FROM ledger.events WHERE op NOT IN ('condemn', 'deleted', 'cut')"
    for step in range(12):
        if step == 11:
            gateway.kill()
            gateway.start()
        before = gateway.query(count)[0][0]
        texts.add(sample(gateway, Idempotency_Key="slot")["text"])
        costs.append(gateway.query(count)[0][0] - before)
        tell(gateway, "saved", step + 1)
    assert (set(costs[:11]), costs[11], len(texts)) == ({costs[0]}, costs[0] + 1, 12)


def test_a_gateway_waits_for_anothers_checkpoint_and_aborts_only_its_own(gateway, serve, engine, threads, url):
    other = serve("--endpoint", engine.url, "--shard", "second")
    with Ledger.connect(url) as ledger:
        run = ledger.attach("job")
        open_one = run.prepare(0, meta={"shard": "gateway"})
        saving = threads.submit(tell, other, "saved", 0)
        wait_until(lambda: gateway.query("SELECT FROM ledger.rollouts WHERE rollout LIKE 'weights.%'"))
        assert open_one.wait().ready
        open_one.commit()
        assert saving.result()["checkpoint"] == open_one.number + 1
        left = run.prepare(0, meta={"shard": "gateway"})
        tell(gateway, "saved", 0)
        assert left.status().state == "aborted"


def test_tokens_carry_their_version_through_an_update_and_a_restart_of_the_gateway(gateway, engine, threads):
    tell(gateway, "weights", 4)
    engine.hold_at = 10
    threads.submit(sample, gateway, Idempotency_Key="k")
    threads.submit(sample, gateway)
    gateway.wait_for_durable(20)
    tell(gateway, "weights", 5)
    gateway.kill()
    wait_until(lambda: engine.held == 0)
    engine.hold_at = None
    gateway.start()
    spans = [{"version": "4", "start": 0, "end": 10}, {"version": "5", "start": 10, "end": 30}]
    assert sample(gateway, Idempotency_Key="k")["weight_versions"] == spans
    assert sample(gateway)["weight_versions"] == [{"version": "5", "start": 0, "end": 30}]


def test_a_wrong_control_request_changes_nothing(gateway):
    tell(gateway, "saved", 3)
    for path, body, status in [
        ("weights", {"weight_version": 2}, 409),
        ("restart", {"weight_version": 1}, 409),
        ("weights", {"weight_version": "4"}, 400),
        ("restart", {"weight_version": 3, "forwards": True}, 400),
        ("saved", {}, 400),
        ("other", {"weight_version": 3}, 404),
    ]:
        assert gateway.post(f"/ledger/{path}", body).status_code == status
    assert sample(gateway)["weight_versions"][0]["version"] == "3"
    assert gateway.query("SELECT max(launch) FROM ledger.events") == [(1,)]


def test_a_second_gateway_takes_part_in_saves_and_follows_a_restart(gateway, serve, engine):
    other = serve("--endpoint", engine.url, "--shard", "second")
    tell(gateway, "saved", 1)
    first = steps(other, [1])
    tell(gateway, "restart", 1, forward=True)
    wait_until(lambda: gateway.query("SELECT FROM ledger.events WHERE type = 'join' AND launch = 2 OFFSET 1"))
    assert steps(other, [1]) == first


def test_a_gateway_stops_when_another_takes_its_shard(gateway, serve, engine):
    successor = serve("--endpoint", engine.url)
    assert gateway.process.wait(60) == 1
    assert sample(successor)["finish_reason"] == "length"


def test_keep_for_empties_the_ledger_and_frees_a_key(serve, engine):
    gateway = serve("--endpoint", engine.url, "--keep-for", "0.5")
    first = [sample(gateway), sample(gateway, Idempotency_Key="k")]
    assert "kept for 0.5 seconds (--keep-for)" in gateway.log.read_text()
    wait_until(lambda: gateway.query(PROTECTED) == [(0,)])
    assert sample(gateway, Idempotency_Key="k") not in first
