"""The environment variables that lead a command's clients to the gateway."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

_log = logging.getLogger("prefix_ledger")
_ENDINGS = ("_BASE_URL", "_API_BASE")
_ANTHROPIC = "ANTHROPIC_BASE_URL"
_ANTHROPIC_ITSELF, _ITS_KEYS = "https://api.anthropic.com", "sk-ant-"
_PREFERRED = ("OPENAI_API_BASE", _ANTHROPIC)  # their clients would go past the gateway
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def _server(url: str) -> tuple[object, ...] | None:
    try:
        parts = urlsplit(url.strip())
        host = "localhost" if parts.hostname in _LOOPBACK else parts.hostname
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        return None
    return parts.scheme, host, port, parts.path.rstrip("/").removesuffix("/v1")


def for_command(inherited: Mapping[str, str], address: str, endpoints: Sequence[str], token: str) -> dict[str, str]:
    """`address` ends in /v1. A variable that names another server stays, since that may be a judge's."""
    root, served = address.removesuffix("/v1"), set(map(_server, endpoints))
    own_key = inherited.get("ANTHROPIC_API_KEY") or inherited.get("ANTHROPIC_AUTH_TOKEN", "")
    if own_key.startswith(_ITS_KEYS) and not inherited.get(_ANTHROPIC):  # its calls are not for another server
        inherited = {**inherited, _ANTHROPIC: _ANTHROPIC_ITSELF}
    ours = {"OPENAI_BASE_URL": address} | ({} if inherited.get(_ANTHROPIC) else {_ANTHROPIC: root})
    for name, url in inherited.items():
        if name in ours or not name.endswith(_ENDINGS) or not url:
            continue
        if _server(url) in served:
            # A base URL has a path, such as /v1. A client that is given the bare server adds its own.
            has_path = urlsplit(url.strip()).path.strip("/")
            ours[name] = address if has_path and not name.startswith("ANTHROPIC_") else root
        elif name in _PREFERRED:
            _log.warning("%s names another server, so the clients that read it go past the gateway.", name)
    if endpoints and (url := inherited.get("OPENAI_BASE_URL", "")) and _server(url) not in served:
        _log.warning("OPENAI_BASE_URL names another server. The command gets the gateway in its place.")
    keys = ["OPENAI_API_KEY"]
    keys += ["ANTHROPIC_API_KEY"] * (_ANTHROPIC in ours and bool(token or "ANTHROPIC_AUTH_TOKEN" not in inherited))
    # The clients refuse to start without a key.
    return dict.fromkeys(keys, "none") | dict(inherited) | ours | dict.fromkeys(keys if token else (), token)
