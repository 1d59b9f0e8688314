import sys
import traceback
from pathlib import Path

import pytest

from prefix_ledger.core.errors import UsageError
from prefix_ledger.stores.registry import file_path, open_store, store_url


@pytest.mark.parametrize("name", ["a b", "données/雪", "50%20#1?x=y", "me@lab", "a:b", "caf\udce9", "end "])
def test_a_path_round_trips(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = store_url(name)
    assert url == store_url(tmp_path / name) == store_url(url) == (tmp_path / name).as_uri()
    assert file_path(url) == str(tmp_path / name)


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("file:///a b/é/", "file:///a%20b/%C3%A9"),
        ("FILE://localhost/a", "file:///a"),
        ("//a", "file:///a"),
        ("~/a", "file:///home/me/a"),
        ("S3://bucket/Prefix/", "s3://bucket/Prefix"),
        ("gs://bucket", "gs://bucket"),
        ("tq://", "tq://"),
    ],
)
def test_spellings(given, url, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert store_url(given) == url


BAD = [
    *("", " ", "a\0", "file://", "file://CANARY/a", "file:///a%00", "file://me:CANARY@host/a", "s3://", "s3://b/../a"),
    *("s3://key:CANARY@bucket", "s3://key:CANARY/x@bucket", "s3://key:CANARY", "s3://bucket?x=CANARY"),
    *("tq://a?token=CANARY", "ftp://host/CANARY", "a b://CANARY", Path("s3://key:CANARY@bucket")),
]


@pytest.mark.parametrize("location", BAD)
def test_a_bad_location_is_refused_without_being_repeated(location):
    with pytest.raises(UsageError) as caught:
        store_url(location)
    assert "CANARY" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("run", ["", ".", "..", "a/b"])
def test_a_run_is_one_folder(run, tmp_path):
    with pytest.raises(UsageError):
        open_store(tmp_path, run)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, "prefix_ledger.stores.s3.store", raising=False)
    with pytest.raises(UsageError, match=r"pip install '\.\[s3\]'"):
        open_store("s3://bucket", "run")
