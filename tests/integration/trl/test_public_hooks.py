"""On a TRL that the plug-in does not know, it keeps whole completions through public hooks alone."""

import pytest
import trl
from trl import GRPOTrainer, RLOOTrainer

from tests.support.trl import tiny
from tests.support.trl.launches import Kill, as_a_later_trl

pytestmark = pytest.mark.isolated

TOOLS = {"calls": ["double"], "extras": {"tools": [tiny.double]}, "max_tool_calling_iterations": 2}


def with_a_renamed_hook():
    turn = GRPOTrainer._generate_single_turn
    GRPOTrainer._generate_single_turn = lambda self, prompts, *rest, **named: turn(self, prompts, *rest, **named)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        pytest.param({}, "has not been tested on trl 1.99.0", id="plain"),
        pytest.param({**TOOLS, "max_completion_length": 600}, "has not been tested", id="tools"),
        # transformers 5.17 cannot load an optimizer into two processes on a CPU, so this one has no save.
        pytest.param(
            {"kind": RLOOTrainer, "processes": 2, "save_steps": 9}, "has not been tested", id="RLOO on two processes"
        ),
        pytest.param({"prepare": with_a_renamed_hook}, "`_generate_single_turn` is gone", id="a hook has moved"),
    ],
)
def test_it_resumes_to_the_unbroken_weights_and_says_once_what_it_keeps(new_job, options, said):
    if trl.__version__.startswith("1.15"):  # `make test-old-trl` has the real thing
        options, said = {**options, "prepare": int}, "has not been tested on trl 1.15"
    options = {"prepare": as_a_later_trl, "max_completion_length": 12, "max_steps": 5, **options}
    unbroken, job = new_job(**options).launch(), new_job(**options)
    job.launch(Kill("learn", 3))
    last = job.launch()
    assert last.weights == unbroken.weights, last.log
    assert [last.metric("ledger/generated_tokens")[step] > 0 for step in (3, 4, 5)] == [False, False, True]
    assert (last.log.count(said), last.log.count("only whole completions")) == (1, 1)
    assert job.query("SELECT finished FROM ledger.runs WHERE run = %s") == [(True,)]


def test_it_checks_the_weights_too(new_job):
    job = new_job(prepare=as_a_later_trl, max_completion_length=12, max_steps=3, save_steps=10)
    job.launch(Kill("learn", 2))
    last = job.launch(learning_rate=0.02)
    assert [tokens > 0 for tokens in last.metric("ledger/reused_tokens").values()] == [True, False, False]
