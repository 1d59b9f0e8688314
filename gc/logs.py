"""The watching collector's log: an event name and fields for each record, and silence while nothing changes."""

from __future__ import annotations

import json
import logging
from dataclasses import asdict
from datetime import UTC, datetime

from prefix_ledger.core.errors import LedgerError
from prefix_ledger.gc.report import UNREACHABLE, Report

_log = logging.getLogger("prefix_ledger.gc")


def log_event(level: int, event: str, **fields: object) -> None:
    """Any handler shows the fields, as escaped JSON. A structured one finds them in `record.fields`."""
    _log.log(level, "%s %s", event, json.dumps(fields), extra={"event": event, "fields": fields})


class JsonLines(logging.Formatter):
    """One ASCII line a record, so that no name can forge a record or act on a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.fromtimestamp(record.created, UTC).isoformat(), "level": record.levelname.lower()}
        if hasattr(record, "event"):
            return json.dumps({**line, "event": record.event, **getattr(record, "fields", {})})
        return json.dumps({**line, "event": "message", "message": record.getMessage()})


class PassLog:
    def __init__(self, outage_level: int) -> None:
        self._outage_level = outage_level
        self._states: dict[str, object] = {}
        self._waiting_for: str | None = None

    def asked_for_runs(self, error: LedgerError | None) -> None:
        if error is not None and error.code != self._waiting_for:
            log_event(self._outage_level, "waiting", cause=error.code, message=str(error))
        elif error is None and self._waiting_for is not None:
            log_event(logging.INFO, "resumed")
        self._waiting_for = None if error is None else error.code

    def passed(self, report: Report) -> None:
        state = (report.skipped, "hold" in report.kept, sorted(report.problems))
        did_work = report.keys_condemned or report.keys_freed or report.bytes_freed
        if did_work or state != self._states.get(report.run):
            levels = (self._outage_level if code in UNREACHABLE else logging.ERROR for code in report.problems)
            log_event(max(levels, default=logging.INFO), "pass", **asdict(report))
        self._states[report.run] = state
