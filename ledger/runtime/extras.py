"""Saying which extra to install when a library is missing."""

from __future__ import annotations

from importlib.util import find_spec

from prefix_ledger.core.errors import UsageError


def require(extra: str, *modules: str, by: str = "This engine") -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UsageError(
            f"{by} needs {' and '.join(missing)}. Install the extra `{extra}`: "
            f"pip install '.[{extra}]' in prefix-ledger's folder."
        )
