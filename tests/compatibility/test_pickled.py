"""What a release pickled loads, and works, in every later one."""

import asyncio
import pickle
import shutil
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict

from prefix_ledger import Retry, errors
from prefix_ledger.client.link import _shared_link
from tests.compatibility.stored import PROMPT, RUN, restore_database, store_in

PICKLES = sorted(Path(__file__).parent.glob("format-*/objects.pickle"))


@pytest.fixture(params=PICKLES, ids=lambda path: path.parent.name)
def old(request, empty_url, tmp_path, monkeypatch):
    """The objects, on the database and the store that they were taken from."""
    restore_database(request.param.parent, empty_url)
    for name, value in conninfo_to_dict(empty_url).items():
        monkeypatch.setenv({"dbname": "PGDATABASE"}.get(name, f"PG{name.upper()}"), value)
    with store_in(shutil.copytree(request.param.with_name("store"), tmp_path / "store")):
        objects = pickle.loads(request.param.read_bytes())
        yield objects
        objects["ledger"].close()
    _shared_link.cache_clear()


def _attributes(each):
    """Reads every public one, so that a property which needs a field that the pickle lacks fails here."""
    return {name: getattr(each, name) for name in dir(each) if not name.startswith("_")}


def test_handles_work(old):
    ledger, run, committed, opened = (old[name] for name in ("ledger", "run", "committed", "open"))
    assert _attributes(run).keys() == _attributes(ledger.attach(RUN)).keys()
    assert _attributes(committed).keys() == _attributes(run.checkpoints()[0]).keys()
    assert (run.name, run.launch, run.meta, run.completed()) == (RUN, 2, {"model": "toy"}, ["done"])
    assert run.admit("new", "w0") == ["new"]
    assert run.read("done")[0].calls[0].ids == [21, 2]
    run.retire([old["trajectory"]])
    assert asyncio.run(old["async ledger"].attach(RUN)).launch == 2

    assert run.prepare(3).number == opened.number
    ledger.join(RUN, "w0").contribute(opened)
    committed.pin()
    assert (opened.wait().ready, opened.commit(), opened.status().state) == (True, [], "committed")
    committed.pin(False)
    committed.release()
    assert [each.number for each in run.checkpoints()] == [opened.number]
    assert pickle.loads(pickle.dumps(run)).live() == ["cut 问题", "new"]
    run.finish()


def test_results_and_errors_read_as_they_did(old):
    trajectory, result, status = old["trajectory"], old["result"], old["status"]
    [fresh] = old["ledger"].attach(RUN).read("done")
    for loaded, new, unequal in ((trajectory, fresh, "calls"), (result, fresh.calls[1], "arrays")):
        assert _attributes(loaded) | {unequal: None} == _attributes(new) | {unequal: None}
        assert repr(loaded) == repr(new)
    assert (trajectory.meta, trajectory.admit_meta) == ({"reward": 0.5}, {"answer": 4})
    assert (result.prompt_ids, result.ids, result.logprobs) == ([*PROMPT, 21, 2, 14], [22, 2], [-0.5, -0.25])
    assert result.arrays["experts"].tolist() == [[1, 2], [3, 4]]
    assert (status.ready, status.contributed, old["retry"]) == (True, {"w0": old["contribution"]}, Retry(timeout=7))
    assert len(old["errors"]) > 40
    for error in old["errors"]:
        name = error.message.removeprefix("a ")
        assert (type(error), error.details) == (getattr(errors, name), {"rollout": "r"})
        assert str(error).startswith(error.message)
