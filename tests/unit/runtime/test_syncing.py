import errno
import os
import stat

import pytest

from prefix_ledger.runtime.syncing import sync


def test_a_file_system_that_cannot_sync_a_folder_is_forgiven_only_that(tmp_path, monkeypatch):
    refused = []

    def fsync(descriptor):
        refused.append(stat.S_ISDIR(os.fstat(descriptor).st_mode))
        raise OSError(errno.EINVAL, "Invalid argument")

    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "fsync", fsync)
    sync(tmp_path)
    with pytest.raises(OSError, match="Invalid argument"):
        sync(tmp_path / "file")
    assert refused == [True, False]
