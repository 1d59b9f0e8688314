"""What takes the place of `trainer.train`. The trainer's methods are replaced on the instance, and only meanwhile."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.trl import fingerprint
from prefix_ledger.integrations.trl.base_hooks import BaseHooks
from prefix_ledger.integrations.trl.hooks import Hooks
from prefix_ledger.integrations.trl.public_hooks import PublicHooks
from prefix_ledger.integrations.trl.ranks import Options, Ranks, from_main
from prefix_ledger.integrations.trl.requirements import check_trainer, is_asynchronous, why_untested


class DurableTrain:
    def __init__(self, trainer: Any, options: Options) -> None:
        check_trainer(trainer)
        if isinstance(trainer.train, DurableTrain):
            raise UsageError("this trainer is durable already")
        self._trainer, self._options, self._stock = trainer, options, trainer.train
        self._learning: dict[str, Any] | None = None

    def __call__(self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **named: Any) -> Any:
        trainer = self._trainer
        check_trainer(trainer)
        if trial is not None:
            raise UsageError("durable cannot work with trial=: a search is many runs, and each needs its own trainer")
        with ExitStack() as held:
            ranks = Ranks(trainer, self._options, resume_from_checkpoint, held)
            folder = ranks.saved.folder
            # A second `train` in one process finds the weights and the optimizer changed, unless it loads them again.
            if self._learning is None or folder is None:
                self._learning = from_main(lambda: fingerprint.learning(trainer, self._options.fingerprint))
            hooks = _hooks_for(trainer)(trainer, ranks, self._learning)
            with ExitStack() as patches:
                hooks.install(patches)
                output = self._stock(folder and str(folder), None, *others, **named)
            hooks.finish()
        return output


def _hooks_for(trainer: Any) -> type[BaseHooks]:
    if why_untested(trainer):
        return PublicHooks
    if not is_asynchronous(trainer):
        return Hooks
    from prefix_ledger.integrations.trl.asynchronous.hooks import AsyncHooks  # an older TRL lacks what it imports

    return AsyncHooks
