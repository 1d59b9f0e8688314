"""The `prefix-ledger` program: its commands, and the exit code for each kind of error."""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
from collections import defaultdict
from typing import Annotated, Any

import typer

from prefix_ledger.cli import commands
from prefix_ledger.cli.echoes import CarefulGroup, refuse_misplaced_url, without_passwords
from prefix_ledger.cli.output import EXIT_FAULT, EXIT_UNREACHABLE, EXIT_USAGE, note
from prefix_ledger.core.errors import LedgerError, Unreachable, UsageError
from prefix_ledger.runtime.cycle_collector import allow_pauses


class GroupedCommands(CarefulGroup):
    """Typer shows a command's `rich_help_panel` only through Rich, whose import would double the time of `--help`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        groups = defaultdict(list)
        for name, command in self.commands.items():
            # The whole first sentence, which is wrapped and not cut short.
            groups[getattr(command, "rich_help_panel", "")].append((name.ljust(width), command.get_short_help_str(200)))
        for heading, rows in groups.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


# Tracebacks with local variables would show passwords and tokens.
app = typer.Typer(cls=GroupedCommands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _add_commands(folder: str, heading: str) -> None:
    package = importlib.import_module(f"{commands.__name__}.{folder}")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        added = importlib.import_module(module.name).app
        for command in (*added.registered_commands, *added.registered_groups):
            command.rich_help_panel = heading
        app.add_typer(added)


for _folder, _heading in commands.HEADINGS.items():
    _add_commands(_folder, _heading)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"prefix-ledger {version('prefix-ledger')}")
        raise typer.Exit


@app.callback()
def _program(
    url: Annotated[str | None, typer.Option(help="The database, for any command.", show_default=False)] = None,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Keep half-finished rollouts across crashes, and delete them only when that is safe."""
    if url:
        os.environ["PREFIX_LEDGER_URL"] = url


def main() -> None:
    # A batch makes this many objects and no cycle, and Python would search them over and over.
    importlib.import_module("gc").set_threshold(100_000)
    allow_pauses()
    try:
        refuse_misplaced_url()
        app(prog_name="prefix-ledger")
    except LedgerError as error:
        note(without_passwords(f"error ({error.code}): {error}"))
        if isinstance(error, Unreachable):
            sys.exit(EXIT_UNREACHABLE)
        sys.exit(EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAULT)
