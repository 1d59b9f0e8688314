"""Rollouts of several turns: what a trajectory holds, and that its prompts can always be read back."""

import pytest

from prefix_ledger import errors
from tests.support.job import PROMPT, ask, generate


def converse(rollout, turns, outputs, context=PROMPT, **options):
    """Each turn's prompt is all that came before, and a tool's token."""
    for turn, output in zip(turns, outputs, strict=True):
        call = ask(rollout, f"t{turn}", context, **options)
        if not call.done:
            generate(call, *output).seal("stop")
        context = [*context, *call.ids, 500 + turn]
    return context


def trajectory(job):
    return [(call.name, call.prompt_ids, call.ids) for call in job.run.read("a")[0].calls]


def test_a_terminal_row_holds_only_the_new_part_of_its_prompt(job):
    _, rollout = job.start()
    converse(rollout, range(3), [[1], [2], [3]], context=list(range(5000)))
    ask(rollout, "edited", [*range(4000), 7]).seal("stop")
    rollout.complete()
    first, *later = job.column("SELECT (data->>'bytes')::int FROM ledger.events WHERE type = 'seal' ORDER BY position")
    assert first > 20_000
    assert max(later) < 200
    assert trajectory(job)[2:] == [("t2", [*range(5000), 1, 500, 2, 501], [3]), ("edited", [*range(4000), 7], [])]


def test_turns_that_a_restored_agent_skips_stay_in_the_trajectory(job):
    shard, rollout = job.start()
    context = converse(rollout, [0, 1], [[1], [2]])
    _, rollout = job.crash(shard)
    converse(rollout, [2], [[3]], context)
    rollout.complete()
    assert trajectory(job) == [
        ("t0", PROMPT, [1]),
        ("t1", [*PROMPT, 1, 500], [2]),
        ("t2", [*PROMPT, 1, 500, 2, 501], [3]),
    ]


def test_turns_after_where_a_replay_stops_are_left_out(job):
    shard, rollout = job.start()
    converse(rollout, [0, 1], [[1], [2]])
    _, rollout = job.crash(shard)
    converse(rollout, [0], [None])
    rollout.complete()
    assert trajectory(job) == [("t0", PROMPT, [1])]


def test_leaving_out_a_call_keeps_the_prompts_that_built_on_it(job):
    _, rollout = job.start()
    converse(rollout, range(3), [[1], [2], [3]])
    generate(ask(rollout, "unfinished"), 9)
    rollout.complete(meta={"reward": 1}, calls=["t1", "t2"])
    assert trajectory(job) == [("t1", [*PROMPT, 1, 500], [2]), ("t2", [*PROMPT, 1, 500, 2, 501], [3])]
    assert job.column("SELECT call FROM ledger.protection WHERE state = 'protected' ORDER BY call") == ["t1", "t2"]


def test_restarting_a_call_keeps_the_prompts_that_built_on_it(job):
    shard, rollout = job.start()
    generate(ask(rollout), 1).seal("stop")
    generate(ask(rollout, "judge", [*PROMPT, 8]), 2).seal("stop", reasoning_tokens=1, meta={"kept": True})
    _, rollout = job.crash(shard)
    generate(ask(rollout, prompt=[4], on_mismatch="restart"), 3).seal("stop")
    assert ask(rollout, "judge", [*PROMPT, 8]).done
    rollout.complete()
    assert trajectory(job) == [("t0", [4], [3]), ("judge", [*PROMPT, 8], [2])]
    judge = job.run.read("a")[0].calls[1]
    assert (judge.reasoning_tokens, judge.meta) == (1, {"kept": True})


def test_a_prompt_that_would_be_lost_stops_the_completion(job):
    shard, rollout = job.start()
    converse(rollout, [0, 1], [[1], [2]])
    _, rollout = job.crash(shard)
    with pytest.raises(errors.UsageError, match="keeps part of its prompt in call 't0'"):
        rollout.complete(calls=["t1"])
    rollout.complete()
    assert len(trajectory(job)) == 2


def test_completing_needs_sealed_calls_and_may_be_repeated(job):
    shard, rollout = job.start()
    call = generate(ask(rollout), 1)
    with pytest.raises(errors.CallsUnsealed):
        rollout.complete()
    with pytest.raises(errors.UsageError, match="not complete"):
        job.run.read("a")
    call.seal("stop")
    rollout.complete()
    rollout.complete()
    assert (len(job.events("complete")), shard.rollouts()) == (1, [])
    with pytest.raises(errors.RolloutComplete):
        ask(rollout, "more")


def test_the_trainer_never_sees_a_damaged_trajectory(job):
    _, rollout = job.start()
    generate(ask(rollout), 1).seal("stop")
    rollout.complete()
    job.packs("terminal")[0].unlink()
    with pytest.raises(errors.PayloadMissing, match="call 't0' of 'a'"):
        job.run.read("a")


def test_a_trajectory_that_was_done_again_is_not_retired_unread(job):
    shard, rollout = job.start()
    generate(ask(rollout), 1).seal("stop")
    rollout.complete()
    batch = job.run.read("a")
    job.run.supersede("a", carry=False, reason="the reward model was down")
    with pytest.raises(errors.StaleAttempt):
        job.run.retire(batch)
    [again] = shard.rollouts(only_new=True)
    assert (again.attempt, ask(again).ids, shard.rollouts(only_new=True)) == (2, [], [])
    job.run.retire("a", "dropped")
    with pytest.raises(errors.RolloutRetired):
        job.run.read("a")
