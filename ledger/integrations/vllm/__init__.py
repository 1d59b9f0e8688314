"""The plug-in that runs inside a vLLM server, and lets it continue any answer from its saved tokens.

vLLM calls `register` in each of its processes. Nothing here imports the ledger's client or needs its database.
"""

from __future__ import annotations

import logging

# vLLM prints only the loggers that are under its own.
logger = logging.getLogger("vllm.prefix_ledger")


def register() -> None:
    """Changes nothing in a vLLM that is not as this plug-in expects. That server then runs as it would without us."""
    from prefix_ledger.integrations.vllm.expectations import find_surprise

    if surprise := find_surprise():
        logger.warning("The prefix-ledger plug-in is off, because %s.", surprise)
        return
    from prefix_ledger.integrations.vllm.patches import install

    install()
