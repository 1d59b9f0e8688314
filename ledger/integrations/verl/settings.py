"""The plug-in's own settings, and those of verl that it cannot work with."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import psycopg
from omegaconf import OmegaConf
from psycopg.conninfo import conninfo_to_dict

from prefix_ledger.errors import UsageError

_MODES = ("sync", "colocate_async", "separate_async")
_NEVER_SAVED = "verl never finishes such a save, so no restart could load it"
# Each setting that must be off, and why.
_REFUSED = {
    "actor_rollout_ref.rollout.full_determinism": "each slice of a call would draw the same random numbers",
    "actor_rollout_ref.actor.checkpoint.async_save": _NEVER_SAVED,
    "critic.checkpoint.async_save": _NEVER_SAVED,
    "skip.rollout_tq.enable": "it trains on rollouts that the ledger has not seen",
    "trainer.v1.sampler.custom_sampler.path": "the ledger could not tell whether it forms the same batches again",
}


@dataclass(frozen=True)
class Settings:
    """Each is given on verl's command line, as in `+prefix_ledger.run=math-7b`."""

    run: str | None = None
    url: str | None = field(default=None, repr=False)
    store: str | None = None
    slice_tokens: int = 256
    keep_for: float | str | None = None
    required: bool = False
    forward: bool = True
    fingerprint: Any = None


def read(config: Any, machines: int) -> Settings:
    given = config.get("prefix_ledger") or {}
    known = [each.name for each in fields(Settings)]
    if unknown := [str(name) for name in given if name not in known] if isinstance(given, Mapping) else ["a value"]:
        raise UsageError(f"prefix_ledger takes the settings {', '.join(known)}, not {', '.join(unknown)}")
    settings = Settings(**(OmegaConf.to_container(given, resolve=True) if given else {}))
    for name in ("run", "url", "store"):
        if not isinstance(getattr(settings, name), str | None):
            raise UsageError(f"prefix_ledger.{name} must be text, so put it in quotes")
    for name in ("required", "forward"):
        if not isinstance(getattr(settings, name), bool):
            raise UsageError(f"prefix_ledger.{name} must be True or False")
    if type(settings.slice_tokens) is not int or settings.slice_tokens < 1:
        raise UsageError("prefix_ledger.slice_tokens must be a whole number above 0")
    if settings.url:
        _require_no_password(settings.url)
    url = settings.url or os.environ.get("PREFIX_LEDGER_URL") or None
    if machines > 1 and not (url and settings.store):
        raise UsageError("on several machines, set a prefix_ledger.url and a prefix_ledger.store that all can reach")
    if refused := list(_refused(config)):
        raise UsageError(f"prefix-ledger cannot work with {'; nor with '.join(refused)}")
    return replace(settings, url=url)


def _require_no_password(url: str) -> None:
    try:
        parameters = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        raise UsageError("prefix_ledger.url is not a PostgreSQL URL") from None  # the cause would quote it
    if "password" in parameters:
        raise UsageError(
            "prefix_ledger.url has a password, and verl prints its settings and sends them to its trackers. "
            "Use PGPASSWORD, a password file or PREFIX_LEDGER_URL"
        )


def _refused(config: Any) -> Iterator[str]:
    for name, reason in _REFUSED.items():
        if OmegaConf.select(config, name):
            yield f"{name}: {reason}"
    if config.actor_rollout_ref.rollout.name == "trtllm":
        yield "actor_rollout_ref.rollout.name=trtllm: that server ignores max_tokens, so it cannot be asked for a slice"
    mode = config.trainer.v1.trainer_mode
    if mode not in _MODES:
        yield f"trainer.v1.trainer_mode={mode}: it knows only {', '.join(_MODES)}"
    if mode == "sync" and config.trainer.v1.sync.get("parameter_sync_step", 1) != 1:
        yield "trainer.v1.sync.parameter_sync_step: the parts of a step would be formed by timing"
