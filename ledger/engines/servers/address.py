"""Where an inference server is, and the key that it wants."""

from __future__ import annotations

import os
import re
from urllib.parse import urlsplit

from prefix_ledger.core.errors import UsageError

KEY_VARIABLE = "PREFIX_LEDGER_ENGINE_API_KEY"


def base_url(text: str) -> str:
    wrong = UsageError("The endpoint must be a URL such as http://localhost:8000, with no query.")
    try:
        url = urlsplit(text)
        host, _ = url.hostname or "", url.port
    except ValueError:
        raise wrong from None
    if "@" in url.netloc:
        raise UsageError(f"The endpoint's URL must hold no credentials. Set {KEY_VARIABLE} instead.")
    if url.scheme not in ("http", "https") or url.query or url.fragment or not text.isprintable():
        raise wrong
    if not re.fullmatch(r"[\w.:-]+", host):
        raise wrong
    return url.geturl().rstrip("/").removesuffix("/v1")


def secret_from(variable: str) -> str:
    secret = os.environ.get(variable, "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise UsageError(f"{variable} has a character that an HTTP header cannot carry.")
    return secret


def authorization() -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if (key := secret_from(KEY_VARIABLE)) else {}
