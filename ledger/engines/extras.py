"""Saying which extra to install when an engine's library is missing."""

from __future__ import annotations

from importlib.util import find_spec

from prefix_ledger.core.errors import UsageError


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UsageError(
            f"This engine needs {' and '.join(missing)}. Install the extra `{extra}`: "
            f"pip install '.[{extra}]' in prefix-ledger's folder."
        )
