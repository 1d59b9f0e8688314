import gc
import os
from contextlib import ExitStack

import pytest

from prefix_ledger.runtime import cycle_collector
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def _allowed():
    cycle_collector.allow_pauses()
    yield
    cycle_collector._allowed = False


def test_the_search_resumes_after_an_error():
    with pytest.raises(ZeroDivisionError), no_cycle_search():
        with no_cycle_search():
            pass
        assert not gc.isenabled()
        raise ZeroDivisionError
    assert gc.isenabled()


def test_a_long_wait_does_not_keep_it_off_and_its_end_leaves_a_later_pause_alone(monkeypatch):
    monkeypatch.setattr(cycle_collector, "_LONGEST_PAUSE_SECONDS", 0.01)
    with ExitStack() as later:
        with no_cycle_search():
            wait_until(lambda: not cycle_collector._pausing.locked())
            assert gc.isenabled()
            monkeypatch.undo()
            later.enter_context(no_cycle_search())
        assert not gc.isenabled()
    assert gc.isenabled()


def test_a_caller_that_switched_it_off_keeps_it_off():
    gc.disable()
    try:
        with no_cycle_search():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_meanwhile_searches_again():
    with no_cycle_search():
        if (child := os.fork()) == 0:
            os._exit(0 if gc.isenabled() else 1)
    assert os.waitpid(child, 0)[1] == 0
