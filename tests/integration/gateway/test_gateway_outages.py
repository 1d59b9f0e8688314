"""A gateway whose database or store goes away."""

from contextlib import suppress

import httpx
import pytest

from tests.support.engines.stand_in_vllm import COMPLETIONS
from tests.support.outages import IMPATIENT_PROGRAM
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

BODY = {"prompt": "Once", "max_tokens": 30, "return_token_ids": True}
GREEDY = {**BODY, "temperature": 0}


@pytest.fixture
def gateway(serve, engine):
    return serve("--endpoint", engine.url, program=IMPATIENT_PROGRAM, starts=False)


def sample(gateway, body=BODY):
    return gateway.ask(COMPLETIONS, body)["choices"][0]["token_ids"]


def tell(gateway, what, version, **more):
    return gateway.ask(f"/ledger/{what}", {"weight_version": version, **more})


def held_in_mid_answer(gateway, engine, threads):
    """Gives the future of a sample that has durable tokens, and that the engine holds."""
    engine.hold_at = 20
    answer = threads.submit(sample, gateway.launch())
    wait_until(lambda: gateway.query("SELECT count(*) FROM ledger.calls WHERE tokens > 10") == [(1,)])
    return answer


def test_it_gives_the_same_answers_and_then_saves_again(gateway, engine, outage):
    before = sample(gateway.launch(), GREEDY)
    with outage():
        assert [sample(gateway, GREEDY) for _ in range(3)] == [before] * 3
        assert gateway.metric("protected") == 0
    wait_until(lambda: gateway.metric("protected") == 1)
    after = sample(gateway, {**GREEDY, "prompt": "Twice"})
    assert "carries on unprotected" in gateway.log.read_text()
    gateway.kill()
    generated = engine.generated
    assert (sample(gateway.launch(), {**GREEDY, "prompt": "Twice"}), engine.generated) == (after, generated)
    assert gateway.query("SELECT * FROM ledger.violations") == []


@pytest.mark.parametrize("dies_in_it", [True, False])
def test_an_answer_that_was_delivered_in_an_outage_is_not_given_again(gateway, engine, threads, outage, dies_in_it):
    answer = held_in_mid_answer(gateway, engine, threads)
    with outage():
        engine.hold_at = None
        delivered = answer.result()
        if dies_in_it:
            gateway.kill()
    if not dies_in_it:
        wait_until(lambda: gateway.metric("protected") == 1)
        gateway.kill()
    assert sample(gateway.launch())[:10] != delivered[:10]


def test_nor_is_it_given_again_on_another_machine(gateway, serve, engine, threads, outage, tmp_path):
    answer = held_in_mid_answer(gateway, engine, threads)
    with outage():
        engine.hold_at = None
        delivered = answer.result()
        if not (tmp_path / "store").exists():  # the database is then told of the delivery, but is not waited for
            wait_until(lambda: gateway.query("SELECT count(*) FROM ledger.events WHERE type = 'retire'") == [(1,)])
        gateway.kill()
    elsewhere = serve("--endpoint", engine.url, env={"PREFIX_LEDGER_HOME": tmp_path / "elsewhere"}, starts=False)
    assert sample(elsewhere.launch())[:10] != delivered[:10]
    wait_until(lambda: not list(tmp_path.glob("store/job/.reached/unprotected-*")))


def test_a_trainer_steps_and_saves_in_an_outage_and_restarts_from_that_save(gateway, outage):
    tell(gateway.start(), "restart", 0)
    with outage():
        for version in range(4):
            tell(gateway, "weights", version)
            sample(gateway)
        assert tell(gateway, "saved", 4)["checkpoint"] is None
        gateway.kill()
    tell(gateway.start(), "restart", 4, forward=True)
    first = sample(gateway)
    assert tell(gateway, "restart", 4, forward=True)["forward"] is True
    assert sample(gateway) == first


def test_a_key_has_its_first_answer_again_afterwards(gateway, outage):
    def ask():
        return gateway.ask(COMPLETIONS, BODY, Idempotency_Key="k")["choices"][0]["token_ids"]

    gateway.start()
    first = ask()
    with outage():
        ask()
    wait_until(lambda: gateway.metric("protected") == 1)
    assert ask() == first


def test_with_required_it_stops(gateway, outage):
    sample(gateway.start("--required"))
    with outage():
        with suppress(httpx.TransportError):
            assert gateway.post(COMPLETIONS, BODY).status_code == 503
        assert gateway.process.wait(60) != 0
