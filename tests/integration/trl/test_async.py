"""AsyncGRPOTrainer with a real vLLM server: a redo rebuilds the killed run's own weights, and generates nothing twice.

An unbroken run would form other batches, so each test compares with the weights that the killed run itself had.
"""

import os
from collections import Counter

import pytest
from peft import LoraConfig

from prefix_ledger.audit import read_rollouts
from tests.support.trl import asynchronous, servers, tiny
from tests.support.trl.asynchronous import GENERATIONS, lines
from tests.support.trl.launches import Kill, Outage, as_a_later_trl

pytestmark = pytest.mark.isolated

STRAGGLERS = {"TINY_STRAGGLERS": "2.0 3.1"}
LATE = Kill("learn", 7)
UNSEALED = "SELECT rollout, call, tokens FROM ledger.calls WHERE run = %s AND state <> 'sealed' AND tokens > 0"
RESTARTS = "SELECT rollout FROM ledger.events WHERE run = %s AND data->>'restart' IS NOT NULL"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with servers.plain(tiny.write_model(folder / "model", width=128), folder) as vllm:
        yield vllm


@pytest.fixture
def new_job(new_job, server):
    where = {"make": asynchronous.trainer, "model": server.model, "vllm_server_base_url": server.url}
    return lambda **options: new_job(**{**where, "save_steps": 4, **options})


def weights(launch):
    return dict(lines(launch, "weights"))


def assert_redone(killed, again, steps):
    assert [weights(again)[step] for step in steps] == [weights(killed)[step] for step in steps], again.log


def history(*launches):
    """The samples that the last weights have learned from, as (prompt, digest), by step."""
    steps = {}
    for launch in launches:
        own = {}
        for step, samples in lines(launch, "sample"):
            own.setdefault(step, []).extend(map(tuple, samples))
        steps |= own
    return steps


def assert_each_prompt_is_trained_on_once(job, *launches, but=()):
    samples = [sample for step in history(*launches).values() for sample in step]
    counts = Counter(prompt for prompt, _ in samples)
    assert len(set(samples)) == len(samples)
    assert max(counts.values()) == GENERATIONS
    # The later ones were still queued or under way when the training ended.
    assert {prompt for prompt in range(8) if counts[prompt] != GENERATIONS} <= set(but), counts
    assert job.query("SELECT * FROM ledger.violations WHERE run = %s") == []
    assert job.query("SELECT finished FROM ledger.runs WHERE run = %s") == [(True,)]


def test_trl_redo_rebuilds_the_weights_and_continues_rollouts_that_span_versions(new_job):
    job = new_job(max_steps=14, durable={"run": "async", "keep_for": "1h"})
    killed = job.launch(LATE, environment=STRAGGLERS)
    durable = {(rollout, call): tokens for rollout, call, tokens in job.query(UNSEALED)}
    sealed = set(job.query("SELECT rollout, call FROM ledger.calls WHERE run = %s AND state = 'sealed'"))
    last = job.launch()

    assert_redone(killed, last, [5, 6, 7])
    assert [last.metric("ledger/generated_tokens")[step] for step in (5, 6, 7)] == [0, 0, 0]
    assert [last.metric("ledger/drift")[step] for step in (5, 6, 7)] == [0, 0, 0]
    went_on_from = {(rollout, call): start for rollout, call, start, _ in reversed(lines(last, "append"))}
    assert {key: went_on_from[key] for key in durable.keys() & went_on_from.keys()}.items() <= durable.items()
    assert all(went_on_from[name, "turn-0"] == durable[name, "turn-0"] >= 4 for name in ("2.0", "3.1"))
    assert not sealed & went_on_from.keys()
    learned_before = {prompt for step in range(1, 8) for prompt, _ in history(killed)[step]}
    assert not learned_before & {int(name.partition(".")[0]) for name, _ in went_on_from}
    [straggler] = (row for row in read_rollouts("async", url=job.url, outcome="trained") if row["rollout"] == "2.0")
    assert len(set(straggler["weight_versions"])) >= 3
    assert job.query(RESTARTS) == []
    assert_each_prompt_is_trained_on_once(job, killed, last)


if os.environ.get("SOAK"):  # `make test-async` runs these too

    def test_trl_redo_survives_a_kill_in_a_save_and_in_mid_redo_with_dropout(new_job):
        lora = LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.2)
        job = new_job(max_steps=14, gradient_accumulation_steps=2, weight_sync_steps=2, extras={"peft_config": lora})
        killed = job.launch(Kill("mid-save", 8), environment=STRAGGLERS)
        in_mid_redo = job.launch(Kill("learn", 7, 2), also_saves_at=6)
        last = job.launch()
        assert_redone(killed, in_mid_redo, [5, 6, 7])
        assert lines(in_mid_redo, "append") == []
        assert min(weights(last)) == 7  # from the save in mid-redo
        assert_redone(killed, last, [7, 8])
        assert job.query(RESTARTS) == []
        assert_each_prompt_is_trained_on_once(job, killed, last)

    def test_trl_redo_drops_the_stale_groups_again(new_job):
        job = new_job(max_staleness=2, max_steps=14, save_steps=2, save_total_limit=1)
        late = {"TINY_STRAGGLERS": "1.0", "TINY_RELEASE": "5"}
        killed = job.launch(Kill("learn", 11), environment=late, save_steps=100)
        dropped = "SELECT rollout FROM ledger.events WHERE run = %s AND data->>'outcome' = 'dropped' AND launch = "
        before = set(job.query(dropped + "1"))
        last = job.launch()
        assert {("1.0",), ("1.1",), ("1.2",)} <= before <= set(job.query(dropped + "2"))
        assert_redone(killed, last, range(1, 12))
        assert not any(name.startswith("1.") for name, *_ in lines(last, "append"))
        assert_each_prompt_is_trained_on_once(job, last, but={int(name[0]) for (name,) in before if name[1] == "."})

    def test_trl_redo_on_two_processes_ends_with_the_epoch(new_job):
        job = new_job(
            processes=2, max_steps=-1, num_train_epochs=1, rows=30, save_steps=3, per_device_train_batch_size=1
        )
        killed = job.launch(Kill("learn", 4))
        last = job.launch()
        assert_redone(killed, last, [4])
        assert job.query("SELECT finished FROM ledger.runs WHERE run = %s") == [(True,)]
        retired = "SELECT DISTINCT split_part(rollout, '.', 1) FROM ledger.events WHERE run = %s AND type = 'retire'"
        assert 30 <= sum(prompt.isdigit() for (prompt,) in job.query(retired)) < 30 + 5
        assert weights(job.launch()) == {}

    @pytest.mark.parametrize(
        ("change", "said"),
        [
            ({"learning_rate": 3e-3}, "this step gave other weights"),
            ({"extras": {"reward_funcs": [tiny.total]}}, "other rewards"),
            ({"token_budget": 200}, "the token budget"),
        ],
        ids=["rate", "reward", "out of memory"],
    )
    def test_trl_redo_ends_at_a_change_and_no_token_of_the_lost_weights_is_learned(new_job, change, said):
        job = new_job(max_steps=14, learning_rate=1e-3, save_steps=100)
        killed = job.launch(LATE, environment=STRAGGLERS)
        last = job.launch(**change)
        assert said in last.log
        assert ("2.0", 0) in {(name, start) for name, _, start, _ in lines(last, "append")}
        assert weights(last)[7] != weights(killed)[7]
        assert_each_prompt_is_trained_on_once(job, last)

    def test_trl_redo_ends_if_a_reward_reads_another_setting(new_job):
        job = new_job(max_steps=14, save_steps=100, extras={"reward_funcs": [tiny.scaled]})
        killed = job.launch(LATE, environment={"SCALE": "1"})
        last = job.launch(environment={"SCALE": "-1"})
        assert "what a reward reads has changed" in last.log and weights(last)[1] != weights(killed)[1]
        assert_each_prompt_is_trained_on_once(job, last)

    @pytest.mark.parametrize("what", ["database", "store"])
    def test_trl_redo_that_meets_an_outage_trains_on(new_job, what):
        job = new_job(max_steps=16)
        killed = job.launch(LATE)
        partly = {prompt for prompt, _ in history(killed)[5]}  # the rest of such a group is lost, as in stock TRL
        # Each process looks for the ledger every few seconds, and must have found it by the save at step 12.
        last = job.launch(outage=Outage(what, Kill("learn", 4), until=9), seconds_of_a_step=2.0)
        assert_redone(killed, last, [5])
        # The metric stays at 0 for as long as the queue has samples from the outage, which timing decides.
        assert last.metric("ledger/protected")[7] == 0 and "carries on unprotected" in last.log
        assert "is protected again from weight version 12" in last.log
        assert_each_prompt_is_trained_on_once(job, killed, last, but=partly)

    @pytest.mark.parametrize("data", ["rows", "a stream"])
    def test_trl_redo_with_tools_and_conversations_of_several_samples(new_job, data):
        """The model calls tools at random, and its chat template then writes an earlier turn differently."""
        parts = {"tools": [tiny.double]} if data == "rows" else {"environment_factory": tiny.Tally}
        settings = {"max_completion_length": 64, "max_tool_calling_iterations": 1, "token_budget": 1400}
        job = new_job(extras=parts, is_stream=data == "a stream", max_steps=10, **settings)
        killed = job.launch(LATE)
        last = job.launch()
        assert_redone(killed, last, [5, 6, 7])
        samples = [sample for step in history(killed, last).values() for sample in step]
        assert len(set(samples)) == len(samples)
        assert max(Counter(prompt for prompt, _ in samples).values()) > GENERATIONS
        assert killed.counts["tool"] + killed.counts["environment"] > 0
        assert [last.metric("ledger/generated_tokens")[step] for step in (5, 6, 7)] == [0, 0, 0]

    @pytest.fixture(scope="module")
    def masking(server, tmp_path_factory):
        with servers.with_candidate_sets(server.model, tmp_path_factory.mktemp("vllm")) as vllm:
            yield vllm

    @pytest.mark.parametrize("top_k", [8, 100], ids=["kept with the tokens", "kept with the group"])
    def test_trl_redo_keeps_the_candidate_sets_of_top_k_and_top_p(new_job, masking, top_k):
        small = {"max_completion_length": 2, "token_budget": 120, "max_steps": 4, "max_staleness": 1}
        job = new_job(vllm_server_base_url=masking.url, top_k=top_k, top_p=0.5, learning_rate=1e-7, **small)
        killed = job.launch(Kill("learn", 2))
        last = job.launch()
        assert_redone(killed, last, [1, 2])
        # The likelier half of the `top_k` tokens has at least half of their probability.
        largest = dict(lines(last, "largest set"))
        assert all(1 < largest[step] <= top_k / 2 for step in (1, 2, 3, 4)), largest
        # The two agree only if the trainer normalizes over the very sets that the server drew from.
        assert max(last.metric("sampling/sampling_logp_difference/max").values()) < 1e-2

    def test_trl_redo_sends_its_adapters_to_a_server_that_still_has_the_killed_runs(new_job, server, tmp_path):
        """The base model's log-probabilities would be far off."""
        lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=64)
        with servers.with_adapters(server.model, tmp_path) as own:
            settings = {"extras": {"peft_config": lora}, "learning_rate": 1e-6, "max_staleness": 1, "max_steps": 8}
            job = new_job(vllm_server_base_url=own.url, **settings)
            killed = job.launch(Kill("learn", 5))
            last = job.launch()
        assert_redone(killed, last, [5])
        assert max(last.metric("sampling/sampling_logp_difference/mean").values()) < 0.1

    def test_an_untested_trl_gets_no_redo_and_trains_as_it_would(new_job):
        ended = new_job(max_steps=2).launch(prepare=as_a_later_trl)
        assert list(ended.metric("ledger/protected").values()) == [0, 0]
        assert ended.log.count("keeps no rollout") == 1
