"""The rewards of one batch.

A quick function is simply called again after a crash, which is right whatever it depends on. A slow one's values are
stored under its identity and its inputs. If either kind now gives other values, the step gives other weights, and that
ends the redo. `Episode.reward` has the same rule, but here all processes must agree on which functions they skip.
"""

from __future__ import annotations

import inspect
import json
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather

from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl.batch import Batch
from prefix_ledger.integrations.trl.fingerprint import functions_of
from prefix_ledger.integrations.trl.ranks import from_all
from prefix_ledger.layer.episode import SETTINGS_OF_REWARDS, SLOW_SECONDS
from prefix_ledger.layer.identity import Settings, digest, of_function, surroundings, unchanged
from prefix_ledger.layer.randomness import own_randomness

_TABLE = "rewards"

Stock = Callable[[], torch.Tensor]


def score(trainer: Any, batch: Batch, stock: Stock, asked: object) -> torch.Tensor:
    """A row of rewards for each rollout of all processes, as TRL gives them. `asked` is the functions' input."""
    # Format 2 stored a whole table too.
    has_a_table = batch.replayed and all(from_all(_TABLE in batch.stored[0].results))
    if has_a_table or getattr(trainer, "environments", None):
        return _as_one_table(trainer, batch, stock)
    return _by_function(trainer, batch, stock, digest(asked))


def _own_rows(trainer: Any, batch: Batch, table: torch.Tensor) -> np.ndarray[Any, Any]:
    first = trainer.args.process_index * len(batch.names)
    return table[first : first + len(batch.names)].cpu().numpy()


def _as_one_table(trainer: Any, batch: Batch, stock: Stock) -> torch.Tensor:
    """Any of the functions may read an environment, whose state a stored batch does not bring back.

    So they cannot be called again by themselves, and a change to what they read begins the batch again.
    """
    settings, fresh = Settings(functions_of(trainer)["reward function"], set()), None
    if batch.replayed:
        batch.has_departed |= bool(settings.changed_from(batch.stored[0].results.get(SETTINGS_OF_REWARDS, {})))
        batch.raise_if_departed()
    else:
        settings.note_before_the_call()
        fresh = _own_rows(trainer, batch, stock())
        batch.once(SETTINGS_OF_REWARDS, [0], lambda _: settings.record_after_the_call())
    rows = range(len(batch.names))
    stored = batch.once(_TABLE, rows, lambda row: None if fresh is None else fresh[row].astype("<f4").tobytes())
    own = torch.tensor(np.stack([np.frombuffer(row, "<f4") for row in stored]), device=trainer.args.device)
    table: torch.Tensor = gather(own)
    return table


class _Function:
    """One reward function, for one batch."""

    def __init__(self, function: Any, seed: int, device: torch.device, asked: str) -> None:
        self._function, self._seed, self._device = function, seed, device
        self._identity, self._surroundings = of_function(function), surroundings(function)
        self.name = f"reward-{digest(self._identity, asked)}"
        self.stored: list[float] | None = None
        self.is_skipped = False
        # TRL itself calls a reward model, so its time is not known.
        self.seconds = math.inf if isinstance(function, torch.nn.Module) else 0.0

    @property
    def has_a_state(self) -> bool:
        return of_function(self._function) != self._identity

    def record(self, values: list[float]) -> bytes:
        return json.dumps([values, unchanged(self._surroundings, surroundings(self._function))]).encode()

    def take(self, record: bytes) -> None:
        values, read = json.loads(record)
        self.stored = values if read.items() <= self._surroundings.items() else None

    def for_trl(self) -> Any:
        if self.is_skipped:
            return lambda **_: self.stored
        if isinstance(self._function, torch.nn.Module):
            return self._function
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        return self._await if is_async else self._call

    def _call(self, **arguments: Any) -> Any:
        started = time.monotonic()
        # Each has its own draws, so that skipping one changes nothing for the next.
        with own_randomness(self._seed, self._device):
            values = self._function(**arguments)
        return self._noted(values, started)

    async def _await(self, **arguments: Any) -> Any:
        started = time.monotonic()
        return self._noted(await self._function(**arguments), started)

    def _noted(self, values: Any, started: float) -> Any:
        """A stored None may be from a judge that was down, so that rollout gets the fresh value."""
        self.seconds = time.monotonic() - started
        if self.stored is None:
            return values
        return [new if math.isnan(old) else old for old, new in zip(self.stored, values, strict=True)]


def _by_function(trainer: Any, batch: Batch, stock: Stock, asked: str) -> torch.Tensor:
    functions = [
        _Function(function, batch.seed("reward", place), trainer.args.device, digest(place, asked))
        for place, function in enumerate(trainer.reward_funcs)
    ]
    results = batch.aside.results()
    for each in functions:
        if each.name in results:
            each.take(results[each.name])
    # A function may run a collective, so no process decides alone to skip it.
    whole = from_all([each.stored is not None and not any(map(math.isnan, each.stored)) for each in functions])
    for each, in_every_process in zip(functions, zip(*whole, strict=True), strict=True):
        each.is_skipped = all(in_every_process)
    with replaced(trainer, "reward_funcs", [each.for_trl() for each in functions]):
        table = stock()
    slowest = np.max(from_all([each.seconds for each in functions]), axis=0)
    for each, seconds, values in zip(functions, slowest, _own_rows(trainer, batch, table).T, strict=True):
        if each.stored is None and seconds >= SLOW_SECONDS and not each.has_a_state:
            batch.aside.once(each.name, partial(each.record, values.tolist()))
    return table
