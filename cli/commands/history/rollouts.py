from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefix_ledger.cli.options import AsJson, RunName, Url
from prefix_ledger.cli.output import EXIT_FAULT, note, progress, say, say_json, say_table, write
from prefix_ledger.core.errors import LedgerError, PayloadError, UsageError
from prefix_ledger.core.text import counted

if TYPE_CHECKING:
    from prefix_ledger.audit.rollouts.contents import Row
    from prefix_ledger.audit.rollouts.views import Decode

app = typer.Typer()

_ROLLOUTS_LISTED = 200
_FAULTS_NAMED = 20


@app.command()
def rollouts(
    run: RunName,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the calls to a .parquet or .jsonl file."),
    ] = None,
    rollout: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this rollout; * is any text. Can be repeated.")
    ] = None,
    batch: Annotated[int | None, typer.Option(help="Only the rollouts that were retired in this batch.")] = None,
    weight_version: Annotated[int | None, typer.Option(help="Only the calls with a token from these weights.")] = None,
    outcome: Annotated[str | None, typer.Option(help="Only this outcome, such as trained, dropped or live.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Add the text, in this model's tokens.")
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List a run's stored rollouts, show one, or write them as a data set.

    It disturbs no job. If a payload is missing or damaged, it gives the rest and exits with 1.
    """
    from prefix_ledger.audit.rollouts import files, views
    from prefix_ledger.audit.rollouts.reader import read_rollouts

    tally: Counter[str] = Counter()

    def damaged(error: PayloadError) -> None:
        tally["damaged"] += 1
        if tally["damaged"] <= _FAULTS_NAMED:
            note(f"Left out {error.message}")

    rows = read_rollouts(
        run,
        url=url,
        rollouts=rollout or None,
        batch=batch,
        weight_version=weight_version,
        outcome=outcome,
        on_damage=damaged,
    )
    if output is not None:
        files.check_destination(output)
    decode = None if tokenizer is None else _decoder(tokenizer)
    rows = _tallied(rows, tally)
    with_text = rows if decode is None else (views.with_text(row, decode) for row in rows)
    is_one = rollout is not None and len(rollout) == 1 and "*" not in rollout[0]
    if output is not None:
        _write(with_text, output, tally, as_json)
    elif is_one and as_json:
        write(map(files.json_line, with_text))
    elif is_one:
        for line in views.conversation(rows, decode):
            say(line)
    else:
        _list(views.summaries(rows), as_json)

    if tally["damaged"]:
        note(f"Missing or damaged, and left out: {tally['damaged']:,}. `prefix-ledger verify --store` checks the run.")
        raise typer.Exit(EXIT_FAULT)
    if not tally["rows"]:
        is_filtered = bool(rollout) or (batch, weight_version, outcome) != (None, None, None)
        nothing = (
            f"run {run!r} has no stored rollouts{' that match' * is_filtered}. A retired rollout is deleted once no "
            "restart needs it, unless the job has keep_for="
        )
        if output is not None or is_one:
            raise LedgerError(nothing)
        note(nothing)


def _decoder(model: str) -> Decode:
    from prefix_ledger.engines import open_tokenizer

    tokenizer = open_tokenizer(model)

    def decode(ids: Sequence[int], before: Sequence[int]) -> str:
        try:
            return tokenizer.decode(ids, after=before)
        except (LookupError, OverflowError, TypeError, ValueError):
            raise UsageError(f"the run has a token that {model!r} does not know. Name the run's own model") from None

    return decode


def _tallied(rows: Iterator[Row], tally: Counter[str]) -> Iterator[Row]:
    for row in rows:
        tally["rows"] += 1
        tally["tokens"] += len(row["token_ids"])
        tally["checksum_only"] += row["verified"] == "checksum"
        tally["partial"] += row["partial"]
        yield row


def _write(rows: Iterator[Row], output: Path, tally: Counter[str], as_json: bool) -> None:
    from prefix_ledger.audit.rollouts.files import write_rows

    with progress("Rows written") as report:

        def watched() -> Iterator[Row]:
            for row in rows:
                if tally["rows"] % 256 == 0:
                    report(tally["rows"], None)
                yield row

        if not write_rows(watched(), output):
            return
    if as_json:
        counts = {name: tally[name] for name in ("rows", "tokens", "checksum_only", "partial", "damaged")}
        say_json({"file": str(output), **counts})
        return
    say(f"Wrote {counted(tally['rows'], 'row')} with {counted(tally['tokens'], 'generated token')} to {output}")
    if tally["checksum_only"]:
        say(f"Rows without a stored prompt, and so verified by checksum only: {tally['checksum_only']:,}")
    if tally["partial"]:
        say(f"Rows of rollouts that are no longer whole: {tally['partial']:,}")


def _list(summaries: Iterator[Row], as_json: bool) -> None:
    from prefix_ledger.audit.rollouts.views import standing

    if as_json:
        for each in summaries:
            say_json(each)
        return
    lines = [
        [
            each["rollout"],
            standing(each),
            each["batch"],
            f"{each['calls']:,}" + (f" ({each['unfinished']:,} unfinished)" if each["unfinished"] else ""),
            f"{each['longest_prompt']:,}",
            f"{each['tokens']:,}",
            _stretch(each["weight_versions"]),
        ]
        for each in islice(summaries, _ROLLOUTS_LISTED)
    ]
    if lines:
        say_table(["ROLLOUT", "OUTCOME", "BATCH", "CALLS", "PROMPT", "TOKENS", "WEIGHTS"], lines)
    if next(summaries, None):
        say(f"These are the first {_ROLLOUTS_LISTED}; --json has them all")


def _stretch(versions: list[int]) -> str | None:
    if len(versions) > 1:
        return f"{versions[0]} to {versions[-1]}"
    return str(versions[0]) if versions else None
