"""`trl grpo` and `trl rloo` with a durable trainer: python -m prefix_ledger.integrations.trl grpo --config job.yaml"""

from __future__ import annotations

import importlib
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

import trl

from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl import durable

_TRAINERS = {"grpo": "GRPOTrainer", "rloo": "RLOOTrainer"}


@dataclass
class LedgerArguments:
    """Those of `durable`, for the YAML file or the command line."""

    ledger_run: str | None = None
    ledger_url: str | None = field(default=None, repr=False)
    ledger_store: str | None = None
    ledger_fingerprint: str | None = None
    ledger_forward: bool = True
    ledger_keep_for: str | None = None
    ledger_required: bool = False


def main(command: str = "", *arguments: str) -> None:
    if command not in _TRAINERS:
        sys.exit("usage: python -m prefix_ledger.integrations.trl {grpo,rloo} [the arguments of that `trl` command]")
    script = importlib.import_module(f"trl.scripts.{command}")
    parser = trl.TrlParser([*script.make_parser().dataclass_types, LedgerArguments])
    script_args, training_args, *others, ours = parser.parse_args_and_config(arguments, fail_with_unknown_args=False)
    if training_args.resume_from_checkpoint is None:  # so that one command serves every start
        training_args.resume_from_checkpoint = True
    elif str(training_args.resume_from_checkpoint).lower() == "false":
        training_args.resume_from_checkpoint = False
    options = {name.removeprefix("ledger_"): value for name, value in asdict(ours).items()}
    stock = getattr(trl, _TRAINERS[command])

    def durable_trainer(*args: Any, **named: Any) -> Any:
        setattr(trl, _TRAINERS[command], stock)  # the script has what it asked for, and the plug-in needs the class
        return durable(stock(*args, **named), **options)

    with replaced(trl, _TRAINERS[command], durable_trainer):
        script.main(script_args, training_args, *others)


if __name__ == "__main__":
    main(*sys.argv[1:])
