"""A database's URL in any of the usual spellings, and how to speak of it without its password."""

from __future__ import annotations

import re
from difflib import get_close_matches
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from prefix_ledger.core.errors import UsageError

_SQLALCHEMY_SCHEME = re.compile(r"^postgres(ql)?\+\w+://")
_SQLALCHEMY_HOST = re.compile(r"(?<=[?&])host=([\w.-]+)(?::(\d+))?(?:&|$)")
_SECRETS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
_PORTS = re.compile(r"[0-9]{0,5}(,[0-9]{0,5})*")
_MISPLACED_PASSWORD = re.compile(r"password=|://.*@", re.IGNORECASE)
_UNKNOWN = re.compile(r'invalid (?:URI query parameter:|connection option) "([\w.-]{1,64})"$')


def libpq_url(url: str) -> str:
    """The URL as libpq takes it, from SQLAlchemy's spelling too."""
    url = _with_hosts_joined(_SQLALCHEMY_SCHEME.sub("postgresql://", url.strip()))
    if not url:
        raise _malformed()  # libpq would take it for its own default database
    parameters_of(url)
    return url


def _with_hosts_joined(url: str) -> str:
    """SQLAlchemy lists hosts as `?host=a:1&host=b:2`, where libpq would keep only the last."""
    hosts = _SQLALCHEMY_HOST.findall(url)
    if len(hosts) < 2 and not any(port for _, port in hosts):
        return url
    names, ports = zip(*hosts, strict=True)
    joined = f"host={','.join(names)}" + (f"&port={','.join(ports)}" if any(ports) else "")
    rest = _SQLALCHEMY_HOST.sub("", url)
    return rest + ("" if rest.endswith(("?", "&")) else "&") + joined


def parameters_of(url: str) -> dict[str, str]:
    try:
        parameters = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError) as error:
        raise _unknown_parameter(url, str(error)) or _malformed() from None  # libpq's message quotes the URL
    hosts, ports = parameters.get("host", "").split(","), parameters.get("port", "")
    if _spills_password(url, parameters) or not all(map(_is_host, hosts)) or not _PORTS.fullmatch(ports):
        raise _malformed()
    return parameters


def _unknown_parameter(url: str, complaint: str) -> UsageError | None:
    """Names it, unless it could be the rest of a password that has an unescaped ?, & or space."""
    if (found := _UNKNOWN.search(complaint.strip())) is None:
        return None
    name, known = found[1], [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    before, _, after = url.rpartition(f"{name}=")
    likely = get_close_matches(name.lower(), known, n=1, cutoff=0.8)
    if not likely and ("@" in after or any(f"{secret}=" in before for secret in _SECRETS)):
        return None
    advice = f"Did you mean {likely[0]!r}?" if likely else "Only libpq's own are allowed."
    return UsageError(f"the database URL has the unknown parameter {name!r}. {advice}")


def _spills_password(url: str, parameters: dict[str, str]) -> bool:
    """An unescaped @ or /, or a forgotten ?, puts some of a password into the parts that error messages quote."""
    if url.startswith(("postgresql://", "postgres://")):
        authority, _, path = url.partition("?")[0].partition("://")[2].partition("/")
        if authority.count("@") > 1 or "@" in path:
            return True
    return any(_MISPLACED_PASSWORD.search(value) for name, value in parameters.items() if name not in _SECRETS)


def _is_host(host: str) -> bool:
    if host.startswith(("/", "@")):  # a socket's folder, or an abstract socket
        return True
    try:
        return b"@" not in host.encode("idna")  # as the resolver will
    except UnicodeError:
        return False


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
