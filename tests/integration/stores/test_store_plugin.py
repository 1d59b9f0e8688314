"""A third party's store: the one in docs/reference/stores.md, added by an entry point and held to the contract."""

import re
import sys

import pytest

from prefix_ledger.core.errors import UsageError
from prefix_ledger.stores.contract import StoreContract
from prefix_ledger.stores.registry import open_store
from tests.support.processes import ROOT


@pytest.fixture
def installed(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/stores.md").read_text(), re.DOTALL)
    (tmp_path / "my_store.py").write_text(next(block for block in blocks if "class MemoryStore" in block))
    info = tmp_path / "my_store-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-store\nVersion: 1.0\n")
    points = "memory = my_store:MemoryStore\nbroken = my_store:Absent\nfile = my_store:MemoryStore\n"
    (info / "entry_points.txt").write_text(f"[prefix_ledger.stores]\n{points}")
    yield lambda: monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("my_store", None)


class TestPlugin(StoreContract):
    @pytest.fixture
    def store_location(self, installed):
        installed()
        return "memory://test"


def test_the_entry_point_is_what_adds_the_scheme(installed, tmp_path):
    with pytest.raises(UsageError, match="No store is installed for memory"):
        open_store("memory://test", "run")
    installed()
    assert type(open_store("memory://test", "run")).__name__ == "MemoryStore"
    assert type(open_store(tmp_path, "run")).__name__ == "DirectoryStore"
    with pytest.raises(UsageError, match="Absent"):
        open_store("broken://test", "run")
