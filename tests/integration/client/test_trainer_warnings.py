"""What the trainer's side of the client must not take in silence, and must not say untruly."""

import math
import pickle
import shutil

import pytest

from prefix_ledger import errors


@pytest.mark.parametrize(
    ("first", "later", "warns"),
    [(1, 3, True), (1, 2, True), (3, 1, True), (2, None, True), (5, 2, False), (3, 3, False)],
)
def test_a_keep_that_cannot_be_honoured(job, caplog, first, later, warns):
    job.launch(keep=first)
    job.launch(keep=later)
    assert (f"keep={later} has no effect" in caplog.text) == warns


def test_a_run_without_a_head_names_the_checkpoints_that_it_has(job, caplog):
    job.save(job.start()[0])
    job.launch(from_scratch=True)
    assert job.launch().restored is None
    assert "no checkpoint yet" not in caplog.text
    assert caplog.text.endswith("restore that instead: 1\n")


@pytest.mark.parametrize(("versions", "warnings"), [([0, 1, 2, 3], 0), ([0, 0, 0], 0), ([0, 1, 1, 2, 2], 1)])
def test_checkpoints_that_share_a_version_push_out_no_weights_in_silence(job, caplog, versions, warnings):
    shard, _ = job.start()
    for version in versions:
        job.save(shard, weight_version=version)
    assert len(caplog.records) == caplog.text.count("no longer go back to weight version 0") == warnings


def test_a_bulk_method_with_one_bad_item_names_it_and_changes_nothing(job):
    job.launch().admit(["a", "b"], "w0")
    before, long = job.column("SELECT count(*) FROM ledger.events"), "long" * 100
    for mistake, named in [
        (lambda: job.run.admit({"c": None, "d": {"difficulty": math.nan}}, "w0"), "'d'"),
        (lambda: job.run.admit(["c", long], "w0"), "'longlong"),
        (lambda: job.run.retire(["a", long]), "'longlong"),
        (lambda: job.run.supersede(["a", long], carry=True), "'longlong"),
    ]:
        with pytest.raises(errors.UsageError, match=named):
            mistake()
    assert job.column("SELECT count(*) FROM ledger.events") == before


def test_no_handle_gives_out_a_checkpoint_once_the_store_shows_that_events_are_lost(job):
    pickled = pickle.dumps(job.launch())
    [reached] = (job.store / "job" / ".reached").iterdir()
    reached.rename(reached.with_name(f"99-{reached.name.partition('-')[2]}"))  # as a log that had gone further left it
    for attempt in (lambda: job.ledger.attach("job"), lambda: pickle.loads(pickled).prepare(1)):
        with pytest.raises(errors.HistoryRewound):
            attempt()
    shutil.rmtree(job.store)  # a machine without the store can still drive the ledger
    assert job.ledger.attach("job").admit("a", "w0") == ["a"]
