"""What a job can learn of a run's end without fencing it."""

from prefix_ledger import Ledger


def test_a_finished_run_and_its_last_commit_can_be_read_after_release(url, tmp_path):
    with Ledger.connect(url) as ledger:
        run = ledger.start_or_restore("job", ["w0"], tmp_path)
        assert (run.is_finished(), run.last_committed()) == (False, None)
        shard = ledger.join("job", "w0")
        for step in (1, 2):
            checkpoint = run.prepare(0, meta={"step": step})
            shard.contribute(checkpoint)
            checkpoint.commit()
        run.prepare(0, meta={"step": 3})
        assert run.last_committed().meta == {"step": 2}

        run.finish()
        for checkpoint in run.checkpoints():
            checkpoint.release()
        later = ledger.attach("job")
        assert (later.is_finished(), later.checkpoints(), later.last_committed().meta) == (True, [], {"step": 2})
        assert not ledger.start_or_restore("job", ["w0"]).is_finished()
