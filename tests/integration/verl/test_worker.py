"""One worker and one step: slices, tools, loops of the user's own, and what must not pass for stored work."""

import asyncio
import math
from statistics import NormalDist
from types import SimpleNamespace

import pytest
import ray

from prefix_ledger import open_job
from prefix_ledger.errors import Fenced, UsageError
from prefix_ledger.integrations.verl import weights
from prefix_ledger.layer import episode
from tests.support.verl import workers
from tests.support.verl.jobs import HERE, ROLLOUT
from tests.support.verl.server import experts_for

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]

TOOL_ROWS = [1, 3, 5, 7]
OWN = {"agent_name": "own"}


@pytest.fixture(scope="module")
def services(tmp_path_factory, model):
    with workers.services(tmp_path_factory.mktemp("services"), model) as started:
        yield started


@pytest.fixture
def opened(url, tmp_path):
    """A trainer's side of a launch."""
    options = {"url": url, "store": tmp_path / "store", "shard": None, "workers": ["worker-0"], "collect": False}
    return lambda name="job": open_job(name, label="start", fingerprint="same", **options)


@pytest.fixture
def launch(services, opened):
    def go(rows, name="job", fails=False, **options):
        with opened(name) as job:
            result = services.launch(job, rows, **options)
        assert (result.failure is not None) == fails, result.failure
        return result

    return go


def restarts(sql):
    return sql.execute("SELECT data->>'restart' FROM ledger.events WHERE data ? 'restart'").fetchall()


def test_the_size_of_a_slice_changes_only_the_number_of_requests(launch):
    """With slices of one token, every call ends just as its slice is full."""
    whole = launch(range(6), "whole", slice_tokens=1000)
    assert len(whole.outputs) == 12
    for size in (1, 5):
        sliced = launch(range(6), f"by-{size}", slice_tokens=size)
        assert sliced.outputs == whole.outputs
        assert len(sliced["answered"]) == sum(-(-call["tokens"] // size) for call in whole["answered"])


def test_a_complete_rollout_needs_no_server_tool_or_reward_function(launch):
    first, again = launch(TOOL_ROWS), launch(TOOL_ROWS, drift=1)
    assert first["tallied"] and first["doubled"] and again.outputs == first.outputs
    assert again["answered"] + again["tallied"] + again["doubled"] + again["rewarded"] == []


def test_a_tool_with_a_state_is_replayed_and_a_function_is_not(launch, sql):
    unbroken = launch(TOOL_ROWS, "unbroken")
    first = launch(TOOL_ROWS, holds=[{"versions": [0], "at": 40}])
    resumed = launch(TOOL_ROWS)
    assert resumed.outputs == unbroken.outputs and restarts(sql) == []
    assert len(first["doubled"]) + len(resumed["doubled"]) == len(unbroken["doubled"]) > len(resumed["doubled"])
    held = {each["sample"] for each in first["held"]}
    replayed = [each for each in first["tallied"] if each["sample"] in held]
    assert replayed and len(first["tallied"]) + len(resumed["tallied"]) == len(unbroken["tallied"]) + len(replayed)


def test_the_turns_after_a_tool_that_answers_differently_start_again(launch, sql):
    first = launch(TOOL_ROWS, holds=[{"versions": [0], "at": 40}])
    resumed = launch(TOOL_ROWS, drift=1)
    tallied = {each["sample"] for each in first["tallied"]} & {each["sample"] for each in first["held"]}
    again = set(resumed.generated()) & {each for each in first.answered() if each[2] < 32}
    assert again and {sample for sample, _, _ in again} <= tallied
    assert min(place for _, _, place in again) > 6  # no first turn
    assert any("mismatch" in reason for (reason,) in restarts(sql)) and len(resumed.outputs) == 8


def test_a_row_that_has_changed_is_generated_and_rewarded_again(launch):
    first = launch([0, 1])
    changed = launch([0, 1], fields={"reward_model": {"ground_truth": "xyz"}})
    assert sorted(changed.generated()) == sorted(first.generated()) and len(changed["rewarded"]) == 4
    assert changed.outputs["0_1_0"]["rm_scores"] != first.outputs["0_1_0"]["rm_scores"]


def test_a_rollout_is_continued_unless_its_server_its_tools_or_its_wish_for_log_probabilities_change(launch, tmp_path):
    (tmp_path / "tools.yaml").write_text((HERE / "tools.yaml").read_text().replace("native", "native, limit: 1"))
    changes = {
        "gpu_memory_utilization": 0.3,
        "dtype": "float16",
        "calculate_log_probs": False,
        "multi_turn.tool_config_path": str(tmp_path / "tools.yaml"),
    }
    restarted = []
    for name, value in changes.items():
        first = launch([0], name, holds=[{"versions": [0], "at": 26}])
        restarted.append(first.answered() < launch([0], name, changes={f"{ROLLOUT}.{name}": value}).answered())
    assert restarted == [False, True, True, True]


def scores(launch):
    return [sum(output["rm_scores"]) for output in launch.outputs.values()]


def reward_with(file, *replacements):
    text = (HERE / "user_code.py").read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    file.write_text(text)
    return {"changes": {"reward.custom_reward_function.path": str(file)}}


def test_a_slow_reward_is_called_again_only_if_it_has_changed(launch, tmp_path):
    first = launch(TOOL_ROWS)
    moved = launch(TOOL_ROWS, **reward_with(tmp_path / "moved.py"))
    assert moved["rewarded"] == [] and moved.outputs == first.outputs
    doubled = launch(TOOL_ROWS, **reward_with(tmp_path / "doubled.py", ("SCALE = 1", "SCALE = 2")))
    # The score counts what the tool noted, and the tool has not run again.
    assert scores(doubled) == [2 * each for each in scores(first)]
    assert doubled["answered"] + doubled["tallied"] == []


def test_a_slow_reward_is_called_again_if_a_file_that_it_reads_has_changed(launch, tmp_path):
    rubric, log = tmp_path / "rubric.txt", tmp_path / "judge.log"
    logging = ("    time.sleep", f"    print(index, file=open({str(log)!r}, 'a'), flush=True)\n    time.sleep")
    reading = ("SCALE * score", f"int(open({str(rubric)!r}).read()) * score")

    def under(scale):
        rubric.write_text(scale)
        return launch([0, 2], **reward_with(tmp_path / "reading.py", logging, reading))

    first, same, doubled = map(under, "112")
    assert same["rewarded"] == [] and scores(doubled) == [2 * each for each in scores(first)]


def test_a_reward_with_a_state_is_called_again(launch, tmp_path):
    counting = ("SCALE = 1", "SCALE, SEEN = 1, []"), ("    time.sleep", "    SEEN.append(index)\n    time.sleep")
    first, again = (launch([0, 2], **reward_with(tmp_path / "counting.py", *counting)) for _ in range(2))
    assert len(again["rewarded"]) == 4 and again["answered"] == [] and again.outputs == first.outputs


def test_a_quick_reward_is_called_again(launch, monkeypatch):
    monkeypatch.setattr(episode, "SLOW_SECONDS", math.inf)
    first, again = launch([0]), launch([0], worthless=[0])
    assert all(scores(first)) and scores(again) == [0, 0] and again["answered"] == []


def test_a_missing_score_is_not_kept(launch):
    first, again = launch([0, 2], unscored=[0]), launch([0, 2])
    assert [math.isnan(each) for each in scores(first) + scores(again)] == [True] * 2 + [False] * 6
    assert again["rewarded"] == [{"index": 0}] * 2 and again["answered"] == []


def test_a_reward_is_not_called_without_what_a_tool_had_noted_for_it(launch, monkeypatch):
    """A fraction is not JSON, so only the tool can make it again."""
    monkeypatch.setattr(episode, "SLOW_SECONDS", math.inf)
    first, again = (launch([1], fractions=True) for _ in range(2))
    assert again["tallied"] and again.outputs == first.outputs


def test_routed_experts_are_kept_across_slices_and_a_crash(launch):
    options = {"changes": {f"{ROLLOUT}.enable_rollout_routing_replay": True}, "experts": True}
    whole = launch([0, 1], "whole", slice_tokens=1000, **options)
    first = launch([0, 1], holds=[{"versions": [0], "at": 26}], **options)
    resumed, replayed = launch([0, 1], **options), launch([0, 1], **options)
    assert first.answered().isdisjoint(resumed.generated()) and replayed["answered"] == []
    assert whole.outputs == resumed.outputs == replayed.outputs
    output = replayed.outputs["0_1_0"]
    assert output["routed_experts"][:-1] == experts_for(output["prompts"] + output["responses"]).tolist()


def test_the_counts_of_speculative_decoding_add_up_and_are_kept(launch):
    mtp = {f"actor_rollout_ref.model.mtp.{name}": True for name in ("enable", "enable_rollout")}
    for each in (launch([0], changes=mtp, speculates=True) for _ in range(2)):
        assert [output["spec_num_draft_tokens"] for output in each.outputs.values()] == [
            2 * len(output["responses"]) for output in each.outputs.values()
        ]
    assert each["answered"] == []


def test_no_slice_starts_where_sglang_would_refuse_it(launch):
    """The context has 40 places and the prompt 6 tokens, so slices of 8 would start at 38."""
    sglang = {f"{ROLLOUT}.name": "sglang", f"{ROLLOUT}.max_model_len": 40}
    ended = launch([0], changes=sglang, longest_input=40 - 7)
    assert len(ended.outputs["0_1_0"]["responses"]) == 40 - 6 - 1


def test_damaged_payloads_are_made_again(launch, tmp_path):
    first = launch(TOOL_ROWS)
    packs = sorted((tmp_path / "store/job/.packs").iterdir(), key=lambda each: each.stat().st_mtime_ns)
    for pack in packs[len(packs) // 2 :: 3]:
        pack.write_bytes(b"")
    again = launch(TOOL_ROWS)
    assert again["generated"] and again.outputs == first.outputs


def test_a_loop_of_the_users_own_continues_within_its_own_budget(launch):
    options = {"fields": OWN, "sampling": {"max_tokens": 30, "logprobs": False}}
    first = launch([0], holds=[{"versions": [0], "at": 26}], **options)
    resumed = launch([0], **options)
    assert [place for _, _, place in resumed.generated()] == list(range(22, 36))
    assert len(resumed.outputs["0_1_0"]["responses"]) == 30 and "rollout_log_probs" not in resumed.outputs["0_1_0"]
    assert resumed.outputs["0_0_0"] == first.outputs["0_0_0"]


def test_a_stop_token_ends_a_call_at_the_end_of_a_slice(launch):
    ids = launch([0], "free", fields=OWN).outputs["0_1_0"]["responses"]
    stopped = launch([0], fields=OWN, slice_tokens=1, sampling={"stop_token_ids": [ids[5]]})
    assert stopped.outputs["0_1_0"]["responses"] == ids[: ids.index(ids[5]) + 1]


@pytest.mark.parametrize("sampling", [{"frequency_penalty": 0.5}, {"stop": ["zzz"]}, {"repetition_penalty": 1.1}])
def test_a_call_that_slices_could_change_is_one_request(launch, sampling):
    first, again = (launch([0], fields=OWN, sampling=sampling) for _ in range(2))
    assert len(first["answered"]) == 2 and again["answered"] == [] and again.outputs == first.outputs


def test_a_complete_rollout_that_comes_out_differently_is_rewarded_again(launch):
    launch([0], fields=OWN, observation=[1])
    again = launch([0], fields=OWN, observation=[2])
    assert len(again["rewarded"]) == 2 and again.outputs["0_0_0"]["responses"][-1] == 2 and again["answered"] == []


def test_weights_that_cannot_be_read_give_a_fingerprint_that_no_restart_has(services, caplog):
    no_engine = ray.remote(type("NoEngine", (), {})).remote()
    trainer = SimpleNamespace(actor_rollout_wg=SimpleNamespace(workers=[no_engine]))
    first, again = (weights.evidence(trainer, "same") for _ in range(2))
    assert list(first) == ["fingerprint"] and first != again and "weights cannot be read" in caplog.text


def test_images_stop_the_job(launch):
    refused = launch([0], fields=OWN, images=["a picture"], fails=True)
    assert isinstance(refused.failure, UsageError) and "images" in str(refused.failure) and refused.outputs == {}


def test_a_tools_image_stops_the_job(launch):
    assert "a tool's image" in str(launch(TOOL_ROWS, images=["a picture"], fails=True).failure)


def test_an_error_of_the_ledger_reaches_the_trainer(launch, opened):
    fenced = launch([0, 1], meanwhile=lambda: opened().close(), fails=True)
    assert isinstance(fenced.failure, Fenced) and fenced.outputs == {}


def test_what_slices_cost(services, opened):
    """For 64 calls with a prompt of 500 tokens and log-normal lengths, on a server that answers at once."""
    lengths = [round(2000 * math.exp(NormalDist(0, 0.8).inv_cdf((rank + 0.5) / 64))) for rank in range(64)]
    print(f"\n{sum(lengths) // 64} tokens in a call\nslice, requests for a call, sent for a token, lost of a call")
    for size in (64, 128, 256, 512, 1024, max(lengths)):
        with opened(f"by-{size}") as job:
            made, requests = asyncio.run(workers.requests_for(services.config, job, 500, lengths, size))
        assert made == lengths and len(requests) == sum(math.ceil(length / size) for length in lengths)
        sent = sum(prompt for prompt, _ in requests) / sum(lengths)
        lost = sum(tokens**2 / 2 for _, tokens in requests) / sum(lengths)  # by a kill at a random moment
        print(f"{size}, {len(requests) / 64:.1f}, {sent:.1f}, {lost:.0f}")
