import pytest

from prefix_ledger.jobs.drill.report import DrillReport, Kill

RESULT = {"id": 0, "sample": 0, "text": "a", "token_ids": [1, 2], "logprobs": [-1.0, -2.0], "finish_reason": "stop"}


def report(*kills):
    return DrillReport("run", "run-unbroken", "model", logprob_tolerance=0.01, kills=list(kills))


@pytest.mark.parametrize(
    ("actual", "failure"),
    [
        ([], "gave 0 results"),
        ([RESULT, RESULT], "gave 2 results"),
        ([{**RESULT, "token_ids": [1]}], "line 1 in token_ids"),
        ([{**RESULT, "text": "b"}], "line 1 in text"),
        ([{**RESULT, "finish_reason": "length"}], "line 1 in finish_reason"),
        ([{**RESULT, "logprobs": [-1.0, -2.5]}], "differ by up to 0.5"),
    ],
)
def test_any_difference_fails(actual, failure):
    drill = report()
    drill.compare([RESULT], actual)
    assert drill.outputs_identical is False
    assert [failure in text for text in drill.failures] == [True]


def test_rounding_and_a_whole_recovery_pass():
    drill = report(Kill("job", 2, 30, 30), Kill("shard-0", 1, 10, 12))
    drill.compare([RESULT], [{**RESULT, "logprobs": [-1.0, -2.001]}])
    drill.note_recovery(generated=105, tokens=100, calls_restarted=0)
    drill.note_leaks(0, 0)
    assert drill.failures == []
    assert (drill.tokens_recovered, drill.tokens_generated_again, drill.tokens_without_prefixes) == (42, 5, 47)


@pytest.mark.parametrize(
    ("kill", "generated", "restarted", "failure"),
    [
        (Kill("job", 2, 30, 29), 100, 0, "30 tokens saved; 29 came back"),
        (Kill("job", 2, 30, 30), 100, 1, "started again from the prompt"),
        (Kill("job", 2, 30, 30), 99, 0, "produced only 99"),
        (Kill("job", 0, 0, 0), 100, 0, "no token was recovered"),
    ],
)
def test_any_loss_fails(kill, generated, restarted, failure):
    drill = report(kill)
    drill.note_recovery(generated, 100, restarted)
    assert [failure in text for text in drill.failures] == [True]


@pytest.mark.parametrize("left", [(1, 0), (0, 1)])
def test_a_leak_in_the_ledger_or_the_store_fails(left):
    drill = report()
    drill.note_leaks(*left)
    assert len(drill.failures) == 1
