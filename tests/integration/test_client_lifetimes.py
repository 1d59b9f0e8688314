"""What the client lets go of, and what it must not drop, when work ends or is given up."""

import threading
from types import SimpleNamespace

from prefix_ledger import errors
from prefix_ledger.client.batcher import Batcher


def test_callers_in_one_failed_batch_share_no_exception():
    """Through its traceback, one caller would hold the others' frames, and could clear those of a waiting coroutine."""
    queued = threading.Event()

    def apply(commands):
        queued.wait(60)
        raise errors.DatabaseUnreachable("away", {"sqlstate": ""})

    batcher = Batcher(SimpleNamespace(apply=apply, close=lambda: None))
    futures = [batcher.submit([{}]) for _ in range(3)]
    queued.set()
    batcher.close()
    raised = [future.exception() for future in futures]
    assert len(set(map(id, raised))) == 3
    assert {(type(error), error.message) for error in raised} == {(errors.DatabaseUnreachable, "away")}
