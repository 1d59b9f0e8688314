"""What the gateway tells its user: at the start, while it serves, and at the end."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable

from prefix_ledger.gateway import causes
from prefix_ledger.gateway.exits import Closure
from prefix_ledger.gateway.service import Service

Note = Callable[[str], None]

_FIRST_PROGRESS_SECONDS, _LONGEST_PROGRESS_SECONDS = 2.0, 60.0
_LONELY_SECONDS = 60.0


def _duration(seconds: float) -> str:
    unit, size = next((each for each in (("day", 86400), ("hour", 3600)) if seconds >= each[1]), ("second", 1))
    return f"{round(seconds / size, 1):g} {unit}{'s' * (seconds != size)}"


class Notes:
    def __init__(self, service: Service, address: str, note: Note) -> None:
        self._service, self._settings, self._address, self._note = service, service.settings, address, note
        self._kept = f"{_duration(self._settings.kept_seconds)} (--keep-for)"

    def start(self) -> None:
        settings, dispatcher = self._settings, self._service.dispatcher
        offered = len(dispatcher.offered())
        found = f", with {causes.saved_answers(offered)}" if offered else ""
        self._note(f"Serving run {settings.run} at {self._address}{found}.")
        if (withheld := len(dispatcher.shelf) - offered) and dispatcher.weights.last_told is None:
            self._note(
                f"Not giving again {causes.saved_answers(withheld)} that the program has had, since they could be "
                "duplicates. They stay stored, and --replay all gives them to a program that starts over."
            )
        if settings.expires_while_serving:
            self._note(f"Answers are kept for {self._kept}, or until a trainer saves its weights.")
        else:
            self._note(f"Answers are kept until the command exits with 0, and then for {self._kept}.")

    async def meanwhile(self) -> None:
        """Progress comes as whole lines, less and less often, since the command draws on the same terminal."""
        started, pause, last, is_lonely = time.monotonic(), _FIRST_PROGRESS_SECONDS, "", False
        while True:
            await asyncio.sleep(pause)
            if not self._service.requests:
                if self._settings.command and not is_lonely and time.monotonic() - started >= _LONELY_SECONDS:
                    is_lonely = True
                    self._note(f"No request has come yet, so nothing is saved. {self._advice()}")
            elif sys.stderr.isatty() and last != (last := self._progress()):
                self._note(last)
                pause = min(2 * pause, _LONGEST_PROGRESS_SECONDS)

    def _progress(self) -> str:
        metrics = self._service.metrics
        answered, running = metrics.value("responses_total", status="200"), metrics.value("running")
        return f"{answered:,} requests answered, {running:,} running. {self._tokens()}"

    def _tokens(self) -> str:
        reused, generated = (self._service.metrics.value("tokens_total", source=s) for s in ("reused", "generated"))
        return f"{generated:,} tokens were generated, and {reused:,} came from the ledger."

    def _advice(self) -> str:
        return f"The program must take its base URL from OPENAI_BASE_URL or ANTHROPIC_BASE_URL, here {self._address}."

    def end(self, closure: Closure | None) -> None:
        """`closure` is given if the command has done its work."""
        service = self._service
        if service.requests:
            self._note(self._tokens())
        else:
            advice = f" {self._advice()}" * bool(self._settings.command)
            self._note(f"No request came to a durable route, so nothing was saved.{advice}")
        if unclaimed := [each for each in service.dispatcher.offered() if each.is_unclaimed]:
            self._note(causes.summary(unclaimed))
        if closure == Closure.OPEN:
            why = "the command was sent errors" if service.has_sent_errors else "answers went unclaimed"
            self._note(f"The next start goes on with this run, because {why}. Give --fresh to start afresh.")
        elif closure is not None:
            options = "--reopen or --replay all" if closure == Closure.WITHHELD else "--reopen"
            self._note(f"The next start is a fresh one. With {options} it has these answers, for {self._kept}.")
