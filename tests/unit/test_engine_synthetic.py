import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from prefix_ledger.core.errors import LedgerError, UsageError
from prefix_ledger.engines import Request, noise_seed, open_engine, open_tokenizer
from prefix_ledger.engines.interface import Running
from prefix_ledger.engines.noise import sample
from tests.support.jobs.engine_loop import assert_continues, drive, resumed, run

REQUEST = Request("r", list(b"Once upon a time"), [], 200, temperature=1.0, seed=noise_seed(0, "r"))


@pytest.fixture
def engine():
    with open_engine("synthetic", capacity=7) as engine:
        yield engine


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("budget", [10, 2000])
def test_a_call_resumed_from_any_prefix_ends_as_the_unbroken_one(engine, temperature, budget):
    request = replace(REQUEST, temperature=temperature, remaining=budget)
    whole = run(engine, request)
    assert whole.finish_reason == ("length" if budget == 10 else "stop")
    cuts = range(len(whole.ids) + 1)
    for cut, rest in zip(cuts, drive(engine, [resumed(request, whole, cut) for cut in cuts]).values(), strict=True):
        assert_continues(rest, whole, cut)


def test_a_lost_repeated_or_swapped_token_changes_all_that_follows(engine):
    whole = run(engine, replace(REQUEST, remaining=16))
    first, second, *others = whole.ids[:8]
    for prefix in ([second, *others], [first, first, second, *others], [second, first, *others]):
        rest = run(engine, replace(REQUEST, prefix=prefix, remaining=7))
        assert not set(rest.logprobs) & set(whole.logprobs)


def test_calls_end_at_varied_lengths_in_readable_text(engine):
    results = drive(engine, [replace(REQUEST, key=str(n), seed=noise_seed(0, str(n))) for n in range(40)]).values()
    assert {result.finish_reason for result in results} == {"stop", "length"}
    assert len({len(result.ids) for result in results}) > 15
    for result in results:
        assert (result.stop_reason in engine.tokenizer.eos_ids) == (result.finish_reason == "stop")
        assert engine.tokenizer.decode(result.ids).isprintable()
        assert np.float32(result.logprobs).tolist() == result.logprobs
        assert max(result.logprobs) < 0


def test_greedy_ignores_the_seed(engine):
    greedy = replace(REQUEST, temperature=0)
    assert run(engine, greedy) == run(engine, replace(greedy, seed=5))


def test_the_pace_slows_each_step_and_changes_nothing_else(engine, monkeypatch):
    naps = []
    monkeypatch.setattr("prefix_ledger.engines.synthetic.time.sleep", naps.append)
    slow = open_engine("synthetic:0.5")
    request = replace(REQUEST, remaining=3)
    assert run(slow, request) == run(engine, request)
    assert naps == [0.5] * 3
    assert slow.identity == engine.identity == open_tokenizer("synthetic:2").identity


def test_a_cancelled_request_frees_its_place_and_its_key(engine):
    whole = run(engine, REQUEST)
    engine.add(REQUEST)
    engine.step()
    engine.cancel("r")
    assert (engine.free, engine.step()) == (7, [])
    assert run(engine, REQUEST) == whole


def test_the_context_ends_a_call_as_its_budget_does(engine):
    engine.tokenizer.context_length = len(REQUEST.prompt) + 4
    result = run(engine, REQUEST)
    assert (len(result.ids), result.finish_reason) == (4, "length")


def test_a_prompt_that_ends_a_sequence_is_still_continued(engine):
    assert run(engine, replace(REQUEST, prompt=list(engine.tokenizer.eos_ids))).ids


def test_a_log_probability_that_is_no_number_is_never_passed_on(engine):
    with pytest.raises(LedgerError, match="finite"):
        Running(REQUEST, engine.tokenizer).advance(1, math.nan)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"key": "r"}, "already running"),
        ({"prompt": []}, "no tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"remaining": -1}, "remaining"),
    ],
)
def test_a_bad_request_is_refused_and_disturbs_no_other(engine, change, cause):
    engine.add(REQUEST)
    with pytest.raises(UsageError, match=cause):
        engine.add(replace(REQUEST, **{"key": "other", **change}))
    assert [output.key for output in engine.step()] == ["r"]


def test_a_full_engine_takes_no_more():
    engine = open_engine("synthetic", capacity=1)
    engine.add(REQUEST)
    with pytest.raises(UsageError, match="full"):
        engine.add(replace(REQUEST, key="other"))


def test_text_and_messages_are_encoded():
    tokenizer = open_tokenizer("synthetic")
    assert tokenizer.decode(tokenizer.encode("naïve 海")) == "naïve 海"
    assert tokenizer.decode(tokenizer.encode([{"role": "user", "content": "Hi."}])) == "user: Hi.assistant:"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ("\ud800", "surrogate"),
        ([{"role": "user"}], "Message 1"),
        (["hello"], "Message 1"),
        (7, "text or a list"),
        pytest.param("x" * 2**20, "no room", id="long"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, cause):
    with pytest.raises(UsageError, match=cause):
        open_tokenizer("synthetic").encode(prompt)


@pytest.mark.parametrize(
    ("model", "options"),
    [("", {}), ("synthetic:fast", {}), ("synthetic:nan", {}), ("synthetic", {"capacity": 0}), ("m", {"kind": "vllm"})],
)
def test_a_bad_choice_of_engine_is_refused(model, options):
    with pytest.raises(UsageError):
        open_engine(model, **options)


@pytest.mark.parametrize(("endpoint", "extra"), [(None, "transformers"), ("never-reached", "served")])
def test_a_missing_library_names_its_extra(monkeypatch, endpoint, extra):
    monkeypatch.setattr("prefix_ledger.runtime.extras.find_spec", lambda _: None)
    with pytest.raises(UsageError, match=f"extra `{extra}`"):
        open_engine("some/model", endpoint)


def test_the_synthetic_engine_loads_nothing_heavy():
    script = "import sys, prefix_ledger.engines as e; e.open_engine('synthetic'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "httpx"} & set(modules)


def test_seeds_differ_by_job_and_rollout():
    assert len({noise_seed(seed, rollout) for seed in (1, 11, -1) for rollout in ("1", "11", "")}) == 9


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_samples_follow_the_tempered_distribution(temperature):
    chances = np.array([0.6, 0.3, 0.1])
    draws = [sample(np.log(chances), temperature, noise_seed(0, "r"), position) for position in range(4000)]
    tempered = chances ** (1 / temperature)
    assert np.bincount(draws) / len(draws) == pytest.approx(tempered / tempered.sum(), abs=0.025)
