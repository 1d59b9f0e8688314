from __future__ import annotations

import json
import sys
from typing import Annotated

import typer

from prefix_ledger.cli.options import Url
from prefix_ledger.cli.output import EXIT_FAULT, EXIT_USAGE, note
from prefix_ledger.core.errors import UsageError

app = typer.Typer()


@app.command()
def apply(
    file: Annotated[str, typer.Argument(metavar="FILE", help="JSON Lines or a JSON array; - is standard input.")],
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", help="Answers are JSON Lines with or without it.")] = False,
) -> None:
    """Send protocol commands, and print one answer a line, in order.

    Exits with 2 if any line was invalid, else with 1 if any command was refused.
    """
    from pydantic_core import to_json

    from prefix_ledger.cli.command_lines import open_commands, read_batches, write_answers
    from prefix_ledger.postgres.database import Database
    from prefix_ledger.postgres.write.journal import Journal, prepare

    if sys.stdout is None:
        raise UsageError("cannot write the answers: standard output is closed")
    codes: set[str] = set()
    source = open_commands(file)
    sys.setswitchinterval(0.0005)  # or the thread that reads ahead would keep the one that feeds the server waiting
    with Database(url) as database, Journal(database) as journal:
        for numbers, commands in read_batches(source, prepare):
            lines = []
            for number, answer in zip(numbers, journal.apply(commands), strict=True):
                if not answer["ok"]:
                    codes.add(answer["code"])
                    if answer["code"] == "invalid":
                        answer["details"]["line"] = number
                line = to_json(answer)
                # Escaped, text can neither act on a terminal nor pass for the end of a line.
                is_plain = line.isascii() and b"\x7f" not in line
                lines.append(line if is_plain else json.dumps(answer, separators=(",", ":")).encode())
            try:
                write_answers(lines)
            except OSError as error:
                note(f"error: cannot write the answers ({error.strerror}). Stopped after applying line {numbers[-1]}.")
                raise typer.Exit(EXIT_FAULT) from None
    if codes:
        raise typer.Exit(EXIT_USAGE if "invalid" in codes else EXIT_FAULT)
