"""The list of commands in `--help`, with a heading for each folder of `commands`."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from prefix_ledger.cli.echoes import CarefulGroup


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
