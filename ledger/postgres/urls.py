"""Which database is meant, in any of the usual spellings, and how to speak of it without its password."""

from __future__ import annotations

import os
import re
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from prefix_ledger.core.errors import UsageError

URL_VARIABLE = "PREFIX_LEDGER_URL"

_SQLALCHEMY_SCHEME = re.compile(r"^postgres(ql)?\+\w+://")
_SECRETS = ("password", "sslpassword")
_PORTS = re.compile(r"[0-9,]*")


def resolve_url(url: str | None = None) -> str:
    """What libpq should connect to: the URL given, else PREFIX_LEDGER_URL, else the embedded server's."""
    url = url or os.environ.get(URL_VARIABLE)
    if not url:
        from prefix_ledger.postgres import embedded

        return embedded.start()
    url = _SQLALCHEMY_SCHEME.sub("postgresql://", url.strip())
    parameters_of(url)
    return url


def parameters_of(url: str) -> dict[str, str]:
    try:
        parameters = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        raise _malformed() from None  # libpq's message quotes the URL
    # An unescaped @ or / spills the rest of a password into the parts that error messages quote.
    hosts = [host for host in parameters.get("host", "").split(",") if not host.startswith(("/", "@"))]
    spilled = "@" in "".join(hosts) or "@" in url.partition("?")[0].partition("://")[2].partition("/")[2]
    if spilled or not _PORTS.fullmatch(parameters.get("port", "")):
        raise _malformed()
    return parameters


def _malformed() -> UsageError:
    return UsageError(
        "the database URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any of @ / ? % "
        "in the password percent-encoded, or libpq's `host=... dbname=...`"
    )


def public_url(url: str) -> str:
    """A spelling that is fit to show: it still reaches the database, given the password some other way."""
    shown = {name: value for name, value in parameters_of(url).items() if name not in _SECRETS}
    user = quote(shown.pop("user"), safe="") + "@" if "user" in shown else ""
    place = ""
    if re.fullmatch(r"[\w.-]+", shown.get("host", "")):
        place = shown.pop("host") + (":" + shown.pop("port") if "port" in shown else "")
    database = quote(shown.pop("dbname", ""), safe="")
    query = "&".join(f"{name}={quote(value)}" for name, value in shown.items())
    return f"postgresql://{user}{place}/{database}" + (f"?{query}" if query else "")
