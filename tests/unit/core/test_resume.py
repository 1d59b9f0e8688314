import json

import pytest

from prefix_ledger import Ending, errors
from prefix_ledger.core.resume import Left, Policy, Terms, after_prefix, decide, why_too_stale


def terms(max_tokens=10, prompt="p" * 64, **sampling):
    return Terms.of(3, prompt, max_tokens, sampling)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"temperature": 1.0, "top_p": 1, "top_k": -1, "min_p": 0.0, "stop": [], "seed": None, "n": 1}),
        ({}, {"top_k": 0, "presence_penalty": 0, "repetition_penalty": 1.0, "response_format": {"type": "text"}}),
        ({}, {"stream": True, "logprobs": 1, "user": "u", "max_new_tokens": 10, "tool_choice": "auto"}),
        ({"temperature": 2}, {"temperature": 2.0}),
        ({"stop": "a"}, {"stop_strings": ["a", "a"]}),
        ({"stop_token_ids": [2, 1]}, {"stop_token_ids": [1, 2]}),
        ({"min_tokens": 4}, {"min_new_tokens": 4}),
        ({"temperature": 0}, {"temperature": 0.0, "top_p": 0.9, "top_k": 5, "seed": 7}),
        ({"logit_bias": {"5": 1, "6": 2}}, {"logit_bias": {6: 2.0, 5: 1.0}}),
    ],
)
def test_settings_that_mean_the_same_have_one_admission(one, other):
    assert terms(**one).admission == terms(**other).admission


def test_whatever_changes_the_tokens_changes_the_admission():
    variants = [
        terms(),
        terms(max_tokens=11),
        terms(prompt="q" * 64),
        terms(temperature=0),
        terms(temperature=0.7),
        terms(seed=0),
        terms(top_k=1),
        terms(stop_token_ids=[0]),
        terms(eos_token_id=0),
        terms(some_new_setting=0),
    ]
    assert len({each.admission for each in variants}) == len(variants)


def test_the_admission_digest_is_stable():
    """A prefix that one release cut must be continued by the next."""
    assert (
        terms(temperature=0.7, stop=["b", "a"]).admission
        == "6b6d31286d01b2f0c3ced45c520899c88ba7852dd68e8ddd04029ebf70e92935"
    )
    nested = terms(best_of=1, repetition_penalty=1.1, extra_body={"top_k": -1, "min_tokens": 2})
    assert nested.admission == "56a7b53b186e955690f9b26fee392887065e1187cd909d96bc25de905f3f8043"


def test_media_are_part_of_the_admission():
    plain, cat, dog = (Terms.of(3, "p" * 64, 10, {}, media) for media in (None, "c" * 64, "d" * 64))
    assert len({plain.admission, cat.admission, dog.admission}) == 3
    assert (
        dog.differences(10, cat.fingerprints())
        == dog.differences(10, plain.fingerprints())
        == {"media": "the media differ"}
    )


def test_a_second_budget_must_agree():
    with pytest.raises(errors.UsageError, match="max_tokens"):
        terms(max_new_tokens=9)
    with pytest.raises(errors.UsageError, match="max_tokens"):
        terms(extra_body={"max_new_tokens": 9})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "f"}}),
        ("response_format", {"type": "json_object"}),
        ("guided_regex", "a+"),
        ("structured_outputs", {"choice": ["a"]}),
        ("stop", ["</answer>"]),
        ("bad_words", ["word"]),
        ("bad_words", [[1, 2]]),
        ("seed", 0),
        ("presence_penalty", 0.5),
        ("frequency_penalty", -0.5),
        ("n", 4),
        ("best_of", 2),
        ("num_beams", 2),
        ("use_beam_search", True),
        ("thinking_token_budget", 5),
    ],
)
@pytest.mark.parametrize("nests", [(), ("extra_body",), ("sampling_params", "extra_body")])
def test_a_stateful_setting_restarts_unless_the_engine_continues_it(name, value, nests):
    sampling = {name: value}
    for nest in nests:
        sampling = {nest: sampling}
    prefix = Left([1, 2], oldest_version=0)
    assert decide(terms(**sampling), Policy(), prefix).reason.startswith(f"not_continuable: {name} (")
    assert decide(terms(**sampling), Policy(continues={name}), prefix) is None
    assert decide(terms(**sampling), Policy(), prefix._replace(sealed=True)) is None


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.7, "top_p": 0.9},
        {"tool_choice": "none"},
        {"bad_words_ids": [[1], [2]]},
        {"stop_token_ids": [1]},
        {"repetition_penalty": 1.1},
        {"n": 1, "best_of": 1, "num_beams": 1, "use_beam_search": False},
        {"extra_body": {"top_k": 5, "frequency_penalty": 0.0}},
    ],
)
def test_a_stateless_setting_continues(sampling):
    assert terms(**sampling).why_not_continuable(()) is None


@pytest.mark.parametrize(
    ("sampling", "ids", "ending"),
    [
        ({}, [1, 2], None),
        ({}, [1] * 10, Ending("length")),
        ({"eos_token_id": 2}, [1, 2], Ending("stop")),
        ({"eos_token_id": [0, 2]}, [1] * 9 + [0], Ending("stop")),
        ({"eos_token_id": 2, "ignore_eos": True}, [1, 2], None),
        ({"stop_token_ids": [2]}, [1, 2], Ending("stop", 2)),
        ({"extra_body": {"stop_token_ids": [2]}}, [1, 2], Ending("stop", 2)),
        ({"stop_token_ids": [2], "min_tokens": 3}, [1, 2], None),
    ],
)
def test_a_prefix_may_have_ended(sampling, ids, ending):
    assert terms(**sampling).ending_of(ids) == ending


def test_budgets_shrink_by_the_prefix():
    sampling = {"max_new_tokens": 10, "min_tokens": 3, "temperature": 0.5}
    assert after_prefix(sampling, 4) == {"max_new_tokens": 6, "min_tokens": 0, "temperature": 0.5}
    assert after_prefix({"extra_body": {"min_tokens": 5}}, 4) == {"extra_body": {"min_tokens": 1}}


def test_staleness_allows_exactly_its_limit():
    assert why_too_stale(3, 5, 2) is None
    assert why_too_stale(0, 99, None) is None
    assert why_too_stale(3, 6, 2) == "stale: weight version 3 is more than 2 behind 6"


def test_differences_name_settings_and_show_no_text_or_token():
    before = terms(temperature=0.7, stop="SECRET", eos_token_id=50256)
    after = terms(max_tokens=12, prompt="q" * 64, top_k=5, stop="OTHER", eos_token_id=50256)
    assert after.differences(10, before.fingerprints()) == {
        "max_tokens": "max_tokens was 10 and is 12",
        "prompt": "the prompt has other tokens",
        "stop": "stop differs",
        "temperature": "temperature was 0.7 and is the default",
        "top_k": "top_k was the default and is 5",
    }
    recorded = json.dumps(before.fingerprints())
    assert "SECRET" not in recorded
    assert "50256" not in recorded
