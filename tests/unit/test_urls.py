import traceback

import pytest

from prefix_ledger.core.errors import UsageError
from prefix_ledger.postgres.database import resolve_url
from prefix_ledger.postgres.urls import parameters_of, public_url

USUAL = {"user": "u", "password": "hu@sh", "host": "h", "port": "1", "dbname": "d"}


@pytest.mark.parametrize(
    ("url", "differences"),
    [
        ("postgresql://u:hu%40sh@h:1/d", {}),
        (" postgres://u:hu%40sh@h:1/d\n", {}),
        ("postgresql+psycopg://u:hu%40sh@h:1/d", {}),
        ("postgresql+psycopg2://u:hu%40sh@h:1/d?sslmode=require", {"sslmode": "require"}),
        ("postgresql://u@h:1/d?password=hu%40sh&sslpassword=hush", {"sslpassword": "hush"}),
        ("host=h port=1 dbname=d user=u password='hu@sh'", {}),
        ("host=h port=1 dbname=d user=u password=a://b/hu@sh", {"password": "a://b/hu@sh"}),
        ("postgresql://u%40corp:hu%40sh@[::1]:1/d", {"user": "u@corp", "host": "::1"}),
        ("postgresql://u:hu%40sh@/d?host=/run/a%20b&port=1", {"host": "/run/a b"}),
        ("postgresql://u:hu%40sh@h:1,g:2/d", {"host": "h,g", "port": "1,2"}),
        ("postgresql+psycopg://u:hu%40sh@/d?host=h:1&host=g:2", {"host": "h,g", "port": "1,2"}),
        ("postgresql+psycopg://u:hu%40sh@/d?host=h&port=1&host=g", {"host": "h,g"}),
    ],
)
def test_spellings_and_how_they_are_shown(url, differences):
    resolved, expected = resolve_url(url), USUAL | differences
    assert parameters_of(resolved) == expected
    assert parameters_of(public_url(resolved)) == {name: v for name, v in expected.items() if "password" not in name}


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:a@hush@h/d",
        "postgresql://u:a@@hush@h/d",
        "postgresql://u:hush/a@h/d",
        "postgresql://u:12/hush@h/d",
        "postgresql://u:hush%zz@h/d",
        "postgresql://u:hush/d",
        "postgresql://u@h/d&password=hush",
        "postgresql://u@h/d?password=a&hush=b",
        "postgresql://u:12/a?hush=b@h/d",
        "password=a hush=b",
        "postgresql://u:hush@a..b/d",
        "postgresql://u:hush@h:99999999999/d",
        "postgresql://u:hush\udcff@h/d",
        "dbname=postgresql://u:hush@h/d",
        "mysql://u:hush@h/d",
        "password=a hush",
        " ",
    ],
)
def test_a_malformed_url_is_refused_and_never_quoted(url):
    with pytest.raises(UsageError, match="malformed") as raised:
        resolve_url(url)
    assert "hush" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://u:hush@h/d?pgbouncer=true", "'pgbouncer'. Only libpq's"),
        ("postgresql://u@h/d?password=hush&sslMode=require", "'sslMode'. Did you mean 'sslmode'"),
        ("host=h database=d password=hush", "'database'"),
    ],
)
def test_an_unknown_parameter_is_named(url, message):
    with pytest.raises(UsageError, match=f"unknown parameter {message}") as raised:
        resolve_url(url)
    assert "hush" not in "".join(traceback.format_exception(raised.value))


def test_an_argument_comes_before_the_environment(monkeypatch):
    monkeypatch.setenv("PREFIX_LEDGER_URL", "postgresql+asyncpg:///ambient")
    assert (resolve_url(), resolve_url("dbname=given")) == ("postgresql:///ambient", "dbname=given")
