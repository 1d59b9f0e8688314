from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from prefix_ledger.cli.options import AsJson, ExportFile, RunName, RunOrFile, Url
from prefix_ledger.cli.output import EXIT_FAULT, progress, say, say_json, say_table

if TYPE_CHECKING:
    from prefix_ledger.audit.verify.verifier import Payloads, Verdict

app = typer.Typer()

_FAULTS_SHOWN = 20


@app.command()
def verify(
    run: RunOrFile = None,
    store: Annotated[bool, typer.Option("--store", help="Also read back every protected payload.")] = False,
    file: ExportFile = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Check a run's log against the rule, and its projections against its log.

    It changes nothing and is safe on a live run. Exits with 1 if it finds a fault.
    """
    from prefix_ledger.audit.verify import verifier as audit

    with progress("Verifying") as report:
        verdict = audit.verify(run, url, file, store=store, progress=report)
    if as_json:
        say_json(asdict(verdict))
    else:
        _say_verdict(verdict)
        if verdict.store is not None:
            _say_payloads(verdict.store)
        elif store:
            say("The store was not checked, because the log is at fault.")
        if file is not None and verdict.store is not None and verdict.store.bad:
            say("An export cannot tell what was collected after it was written.")
    if not verdict.ok:
        raise typer.Exit(EXIT_FAULT)


def _say_verdict(verdict: Verdict) -> None:
    if verdict.ok:
        agree = ", and the projections agree" if verdict.projections_compared else ""
        say(f"Run {verdict.run} is sound: its {verdict.events:,} events keep the rule{agree}.")
    else:
        subject = "The export" if verdict.run is None else f"Run {verdict.run}"
        say(f"{subject} is not sound. Faults: {verdict.fault_count:,}, the first at position {verdict.position}.")
        shown = verdict.faults[:_FAULTS_SHOWN]
        say_table(("position", "check", "fault"), ((fault.position, fault.check, fault.message) for fault in shown))
        if verdict.fault_count > len(shown):
            say(f"... and {verdict.fault_count - len(shown):,} more")
        if {fault.check for fault in verdict.faults} == {"projection"}:
            say(f"`prefix-ledger rebuild {verdict.run}` makes the projections again from the log.")
    if verdict.hash is not None:
        say(f"The file's hash is {verdict.hash}.")


def _say_payloads(found: Payloads) -> None:
    say(
        f"Of {found.protected:,} protected payloads, {found.match_digest:,} match their digest, {found.intact:,} more "
        f"are intact as far as can be told, and {found.bad:,} are missing or damaged."
    )
    say(f"Checkpoints that can be restored: {', '.join(map(str, found.restorable)) or 'none'}")
    if found.not_restorable:
        say(f"Checkpoints that cannot: {', '.join(map(str, found.not_restorable))}")


@app.command()
def rebuild(run: RunName, url: Url = None, as_json: AsJson = False) -> None:
    """Make a run's projections again from its events, atomically.

    The job and the collector go on while the log is read, and wait while the rows are compared and corrected.
    """
    from prefix_ledger.audit.admin import rebuild as audit
    from prefix_ledger.postgres.database import Database

    with Database(url) as database, progress("Rebuilding") as report:
        rebuilt = audit.rebuild(database, run, report)
    if as_json:
        say_json(asdict(rebuilt))
        return
    say(f"Rebuilt run {run} from {rebuilt.events:,} events. Rows corrected: {sum(rebuilt.corrected.values()):,}.")
    if rebuilt.corrected:
        say_table(("projection", "rows"), rebuilt.corrected.items())
