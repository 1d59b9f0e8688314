"""Which HTTP headers pass through the gateway, and what they say about the caller."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prefix_ledger.gateway.requests import RawHeaders

TOKEN, EPISODE = "X-Prefix-Ledger-Token", "X-Prefix-Ledger-Episode"
KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_IDEMPOTENCY_KEY = "idempotency-key"

_OF_ONE_CONNECTION = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length"}
    | {"proxy-authenticate", "proxy-authorization", "proxy-connection"}
)
_NOT_FOR_THE_ENGINE = _OF_ONE_CONNECTION | {"host", "expect", "accept-encoding", TOKEN.lower(), EPISODE.lower()}
# The gateway unpacks what the engine has compressed, and its own HTTP server writes the date.
_NOT_FOR_THE_CLIENT = frozenset(name.encode() for name in (*_OF_ONE_CONNECTION, "content-encoding", "date"))
_CREDENTIAL = re.compile(r"auth|token|secret|model|deployment|adapter|(?<!idempotency-)key")


class Caller(NamedTuple):
    api_key: str
    idempotency_key: str | None
    episode: str | None
    owner: str | None = None  # a rollout for whose whole life the key's answer is kept

    def __repr__(self) -> str:
        return "Caller()"

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Caller:
        return cls(credentials(headers), headers.get(_IDEMPOTENCY_KEY) or None, headers.get(EPISODE.lower()) or None)


def received(raw: RawHeaders) -> dict[str, str]:
    """By lower-case name, with the values of a repeated header joined."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name, value = raw_name.decode("latin-1"), _text(raw_value)
        headers[name] = f"{headers[name]}{'; ' if name == 'cookie' else ', '}{value}" if name in headers else value
    return headers


def _text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def credentials(headers: Mapping[str, str]) -> str:
    """All that may decide what the engine lets this caller have, or which model a router gives it."""
    others = sorted(
        name for name in headers if _CREDENTIAL.search(name) and name not in ("authorization", TOKEN.lower())
    )
    return headers.get("authorization", "") + "".join(f"\n{name}: {headers[name]}" for name in others)


def for_engine(headers: Mapping[str, str]) -> dict[str, str]:
    named = {name.strip().lower() for name in headers.get("connection", "").split(",")}
    return {name: value for name, value in headers.items() if name not in _NOT_FOR_THE_ENGINE and name not in named}


def for_side_request(headers: Mapping[str, str]) -> dict[str, str]:
    """For what the gateway asks on its own account, which the engine must not take for the client's request."""
    unwanted = (_IDEMPOTENCY_KEY, "x-request-id", "accept", "content-type", "content-encoding")
    return {name: value for name, value in headers.items() if name not in unwanted}


def for_client(raw: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    return [(name.lower(), value) for name, value in raw if name.lower() not in _NOT_FOR_THE_CLIENT]
