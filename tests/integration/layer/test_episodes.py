"""An agent's loop on an episode, run again after a crash."""

import random
import time
from contextlib import suppress

import pytest

from prefix_ledger import RemoteReward, errors, join_job
from prefix_ledger.layer import episode as episodes
from tests.support.job import PROMPT, generate


@pytest.fixture
def slow(monkeypatch):
    """Every reward counts as slow."""
    monkeypatch.setattr(episodes, "SLOW_SECONDS", 0)


def turn(episode, prompt=PROMPT, token=1):
    call = episode.call(prompt, max_tokens=4)
    return (call.result if call.done else generate(call, token).seal("stop")).ids


def play(learner, agent, **options):
    with learner.open(**options) as job:
        return job.play("a", agent)


def test_a_tool_with_a_state_runs_again_only_while_the_rollout_is_unfinished(learner):
    runs = []

    def agent(episode, crashes=False):
        turn(episode)
        answers = (
            episode.tool(lambda: runs.append("plain") or 1),
            episode.tool(lambda: runs.append("state"), has_state=True),
        )
        if crashes:
            raise KeyboardInterrupt
        return answers

    with suppress(KeyboardInterrupt):
        play(learner, lambda episode: agent(episode, crashes=True))
    assert [play(learner, agent) for _ in range(2)] == [(1, None)] * 2
    assert runs == ["plain", "state", "state"]


def test_an_agent_that_departs_after_a_skipped_tool_is_run_again_from_nothing(learner):
    runs = []

    def agent(observation):
        def loop(episode):
            turn(episode)
            episode.tool(lambda: runs.append(observation), has_state=True)
            with suppress(Exception):  # as agents' loops do
                return turn(episode, [*PROMPT, observation], token=observation)

        return loop

    assert [play(learner, agent(each)) for each in (5, 6)] == [[5], [6]]
    assert runs == [5, 6]


def test_a_quick_reward_is_called_again_and_a_new_value_ends_the_redo(learner):
    def life(scale):
        with learner.open(checked=False) as job:
            for step in range(3):
                learner.rollout(job, step)
                assert job.play(str(step), lambda episode: episode.reward(lambda x: scale * x, 2)) == 2 * scale
                job.retire(str(step))
        return learner.generated

    assert [life(1), life(1), life(3), life(3), life(1)] == [[0, 1, 2], [], [1, 2], [], [1, 2]]


def test_a_slow_reward_is_stored_under_its_identity_and_its_inputs(learner, slow):
    def judge(weight):
        return lambda answer: weight * answer + time.time()

    def score(function, answer):
        return play(learner, lambda episode: episode.reward(function, answer))

    first = score(judge(1), 1)
    assert score(judge(1), 1) == first
    assert len({first, score(judge(2), 1), score(judge(2), 2), score(judge(1), 1)}) == 4


def test_a_slow_reward_is_not_kept_if_it_has_a_state_or_gave_none(learner, slow, tmp_path):
    def baseline():
        seen = []
        return lambda: seen.append(1) or time.time()

    assert len({play(learner, lambda episode: episode.reward(baseline())) for _ in range(2)}) == 2
    answer = str(tmp_path / "answer")

    def judge():
        with suppress(FileNotFoundError), open(answer) as file:
            return file.read()

    assert play(learner, lambda episode: episode.reward(judge)) is None
    (tmp_path / "answer").write_text("good")
    assert play(learner, lambda episode: episode.reward(judge)) == "good"


def test_a_slow_reward_and_a_tool_go_by_the_file_that_they_read_and_not_by_their_log(learner, slow, tmp_path):
    log = tmp_path / "log"

    def judge():
        with open(log, "a") as file:
            file.write(".")
        return (tmp_path / "answers.json").read_text()

    def life(answers):
        (tmp_path / "answers.json").write_text(answers)
        log.write_text("")
        return play(learner, lambda episode: episode.tool(judge) + episode.reward(judge)), log.read_text()

    assert list(map(life, "aab")) == [("aa", ".."), ("aa", ""), ("bb", "..")]


def test_a_remote_reward_goes_by_the_identity_given_and_is_slow_if_its_batch_is(learner):
    def score(known_as, calls_in_a_batch=10**9):
        reward = RemoteReward(time.time, lambda: known_as, calls_in_a_batch)
        return play(learner, lambda episode: episode.reward(reward))

    first = score("one")
    assert score("one") == first
    assert len({first, score("two"), score(None), score(None), score("quick", 1), score("quick", 1)}) == 6


def test_a_worker_knows_what_was_dropped_until_the_trainer_ends_the_redo(learner):
    with learner.open() as job:
        for step, outcome in enumerate(("dropped", "trained")):
            learner.rollout(job, step)
            job.retire(str(step), outcome)
    options = {"shard": None, "workers": ["one"], "timed_batches": True}
    with learner.open(**options) as job, join_job(job.invitation, "one") as worker:
        assert [worker.was_dropped(name) for name in "012"] == [True, False, False]
        assert job.next_step() == [("dropped", ["0"]), ("trained", ["1"])]
        job.end_redo("the test asked for that")
        assert job.next_batch() is None and job.next_step() == [] and not worker.was_dropped("0")
        assert worker.play("2", turn) == [1]


def test_work_that_is_skipped_does_not_move_the_trainers_generator(learner):
    def life():
        random.seed(0)
        return play(learner, lambda episode: [episode.tool(random.random) for _ in range(2)]), random.random()

    before = random.getstate()
    (draws, after), again = life(), life()
    random.setstate(before)
    assert (draws, after) == again
    assert len({*draws, after}) == 3


def test_a_swallowed_error_of_the_ledger_stops_the_worker(learner):
    def agent(episode):
        with suppress(Exception):
            episode.call(PROMPT, max_tokens=4, on_mismatch="fail")

    with learner.open() as job:
        generate(job.rollout("a").call("turn-0", [7], max_tokens=4), 1)
        for name, loop in ("a", agent), ("b", turn):
            with pytest.raises(errors.TokenCountMismatch):
                job.play(name, loop)


@pytest.mark.parametrize(
    "mistake", [lambda episode: episode.call(PROMPT, max_tokens=0), lambda episode: episode.tool(lambda: b"bytes")]
)
def test_a_mistake_costs_only_its_own_rollout(learner, mistake):
    with learner.open() as job:
        with pytest.raises(errors.UsageError):
            job.play("a", mistake)
        assert job.play("b", turn) == [1]
        with pytest.raises(errors.UsageError):
            job.raise_failure()


def test_a_tools_answer_is_reused_only_for_the_same_inputs(learner):
    def answer(shift):
        return play(learner, lambda episode: episode.tool(lambda shift: [shift, time.time()], shift))

    first = answer(1)
    assert (answer(1), answer(2)[0]) == (first, 2)


def test_a_drawn_prompt_can_be_dropped_before_it_starts(learner):
    with learner.open() as job:
        job.retire(job.draw(), "dropped")
    with learner.open() as job:
        assert (job.draw(), job.next_batch()) == (["0"], ("dropped", ["0"]))


def test_a_rollout_moves_to_the_worker_that_asks_for_it(learner):
    for shard, token in ("one", 1), ("two", 2):
        with learner.open(shard=None, workers=["one", "two"]) as job, join_job(job.invitation, shard) as worker:
            assert worker.play("a", lambda episode, token=token: turn(episode, token=token)) == [1]


def test_a_worker_does_not_reuse_tokens_of_weights_that_its_trainer_has_not_rebuilt(learner):
    def life(retires):
        learner.generated = []
        with learner.open(shard=None, workers=["one"]) as job, join_job(job.invitation, "one") as worker:
            for step in range(3):
                learner.rollout(worker, step)
                if retires:
                    job.retire(str(step))
        return learner.generated

    assert [life(True), life(True), life(False)] == [[0, 1, 2], [], [1, 2]]
