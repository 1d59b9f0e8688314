"""The drill: one job run unbroken, the same job run under SIGKILLs beside the collector, and what tells them apart."""

from __future__ import annotations

import json
import random
import secrets
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from prefix_ledger import Ledger, LedgerError, Retry, errors
from prefix_ledger.jobs.drill.kills import POLL_SECONDS, STALL_SECONDS, CollectorProcess, DrillFailed, Victim
from prefix_ledger.jobs.drill.processes import Command
from prefix_ledger.jobs.drill.report import LOGPROB_TOLERANCE, DrillReport, Results, read_results
from prefix_ledger.jobs.drill.views import DrillViews
from prefix_ledger.jobs.generate.lifecycle import wind_up
from prefix_ledger.jobs.generate.meter import METER_VARIABLE, Meter
from prefix_ledger.jobs.generate.plan import Order
from prefix_ledger.jobs.generate.settings import Job
from prefix_ledger.jobs.generate.shards.process_pool import STOP_SIGNALS
from prefix_ledger.postgres.database import Database
from prefix_ledger.stores.registry import store_url

_PACED_SYNTHETIC = "synthetic:0.2"  # the same output, but a call takes about half a minute, as a real one does
_BUILT_IN_PROMPTS = [
    f"{opening} {subject}"
    for opening in ("Once upon a time there was", "Nobody in the village had ever seen", "The letter described")
    for subject in ("a lighthouse", "a red kite", "an old map", "a wooden bridge", "a silver key", "a night train")
]
_ERRORS_BY_EXIT = {2: errors.UsageError, 3: errors.Unreachable}


@dataclass(frozen=True)
class DrillOptions:
    model: str = "synthetic"
    prompts: Path | None = None
    kills: int = 2
    seed: int = 0
    max_tokens: int | None = None
    store: str | None = None
    endpoint: str | None = None
    server: str | None = None
    server_wait: float = 600.0

    @property
    def is_synthetic(self) -> bool:
        return self.endpoint is None and self.model.partition(":")[0] == "synthetic"


def drill(
    plan: DrillOptions,
    url: str | None = None,
    collector_url: str | None = None,
    note: Callable[[str], None] = lambda text: None,
) -> DrillReport:
    """Raises where the unbroken job cannot run. Every later fault is in the report."""
    if not 2 <= plan.kills <= 1000:
        raise errors.UsageError(f"--kills must be from 2 to 1,000, not {plan.kills}")
    started = time.monotonic()
    with ExitStack() as stack:
        for number in STOP_SIGNALS:  # SIGINT too, which a shell has its background jobs ignore
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prefix-ledger-drill-")))
        job = _job(plan, folder)
        database = stack.enter_context(Database(url))
        collectors = stack.enter_context(Database(collector_url)) if collector_url else database
        session = _Drill(plan, job, folder, database, collectors.url, note)
        stack.callback(session.kill_all)
        try:
            session.run()
        except DrillFailed as failure:
            session.report.failures.append(str(failure))
        except KeyboardInterrupt:
            session.abandon()
            raise
    report = session.report
    report.passed, report.seconds = not report.failures, round(time.monotonic() - started, 1)
    return report


def _job(plan: DrillOptions, folder: Path) -> Job:
    job = Job(
        plan.prompts or folder / "prompts.jsonl",
        folder / "out.jsonl",
        plan.model,
        store=None if plan.store is None else store_url(plan.store),
        samples=2 if plan.is_synthetic else 1,
        max_tokens=(256 if plan.is_synthetic else 48) if plan.max_tokens is None else plan.max_tokens,
        seed=plan.seed,
        # A server's sampler cannot be put back where it was, so only greedy output can be compared.
        temperature=0.0 if plan.endpoint else 1.0,
        endpoint=plan.endpoint,
        server=plan.server,
        server_wait=plan.server_wait,
    )
    if plan.prompts is None:
        job.prompts.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in _BUILT_IN_PROMPTS))
    elif not plan.prompts.exists():
        raise errors.UsageError(f"cannot read the prompts in {plan.prompts}: No such file")
    elif not plan.prompts.is_file():
        raise errors.UsageError(f"{plan.prompts} is not a regular file, and the drill reads its prompts many times")
    return job


class _Drill:
    def __init__(
        self,
        plan: DrillOptions,
        job: Job,
        folder: Path,
        database: Database,
        collector_url: str,
        note: Callable[[str], None],
    ) -> None:
        self._plan, self._job, self._folder, self._note = plan, job, folder, note
        self._url, self._collector_url = database.url, collector_url
        name = f"drill-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self._killed, self._unbroken = DrillViews(database, name), DrillViews(database, f"{name}-unbroken")
        self._commands: list[Command] = []
        self._stall_seconds = STALL_SECONDS + (plan.server_wait if plan.endpoint else 0)
        self.report = DrillReport(name, self._unbroken.run, plan.model, 0.0 if plan.is_synthetic else LOGPROB_TOLERANCE)

    def run(self) -> None:
        report = self.report
        self._note("Running the job unbroken")
        expected = self._run_unbroken()
        order = Order().grown(len(expected) // self._job.samples, self._job.samples)
        lengths = {order.rollout(place): len(result["token_ids"]) for place, result in enumerate(expected)}
        report.store, report.results, report.tokens = self._unbroken.store(), len(expected), sum(lengths.values())

        self._note(f"Running it again as {report.run}, on two shards, beside the collector")
        collector = CollectorProcess(self._collect(self._killed, "--watch", "--interval=0.2"), self._killed)
        self._try_collecting()
        victim = self._run_killed(collector, lengths)

        actual = read_results(self._folder / report.run / "out.jsonl")
        report.compare(expected, actual)
        self._count_recoveries(victim, sum(len(result["token_ids"]) for result in actual))
        self._count_leaks(collector)

    def _start(self, arguments: list[str], environment: dict[str, str]) -> Command:
        command = Command(arguments, environment, self._folder / f"{len(self._commands)}.log", self._note)
        self._commands.append(command)
        return command

    def _meter(self, views: DrillViews) -> Meter:
        (self._folder / views.run).mkdir(exist_ok=True)
        return Meter(self._folder / views.run)

    def _generate(self, views: DrillViews, model: str, *more: str) -> Command:
        job, folder = self._job, self._folder / views.run
        flags = {"output": folder / "out.jsonl", "model": model, "run": views.run, "store": job.store}
        flags |= {"samples": str(job.samples), "max-tokens": str(job.max_tokens), "seed": str(job.seed)}
        flags |= {"temperature": str(job.temperature), "endpoint": job.endpoint, "server": job.server}
        flags |= {"server-wait": str(job.server_wait)}
        given = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        environment = {"PREFIX_LEDGER_URL": self._url, METER_VARIABLE: str(folder)}
        return self._start(["generate", "--no-collect", *given, *more, "--", str(job.prompts)], environment)

    def _collect(self, views: DrillViews, *more: str) -> Command:
        return self._start(["gc", views.run, *more], {"PREFIX_LEDGER_URL": self._collector_url})

    def _wait(self, command: Command, progress: Callable[[], int] = lambda: 0) -> None:
        seen, since = progress(), time.monotonic()
        while command.status is None:
            command.relay_waiting()
            if progress() != seen:
                seen, since = progress(), time.monotonic()
            if time.monotonic() - since > self._stall_seconds:
                raise DrillFailed(f"a command has made no progress for {self._stall_seconds:g} s: {command.last_words}")
            time.sleep(POLL_SECONDS)

    def _run_unbroken(self) -> Results:
        meter = self._meter(self._unbroken)
        job = self._generate(self._unbroken, "synthetic" if self._plan.is_synthetic else self._plan.model)
        self._wait(job, lambda: meter.generated)
        if job.status:
            cause = job.last_words.partition("): ")[2] if job.status in _ERRORS_BY_EXIT else f"it {job.ending}"
            raise _ERRORS_BY_EXIT.get(job.status, LedgerError)(f"the unbroken job failed: {cause or job.last_words}")
        return read_results(self._folder / self._unbroken.run / "out.jsonl")

    def _try_collecting(self) -> None:
        """One pass over the unbroken run, which shows at once if the collector has the wrong role or database."""
        self._wait(collection := self._collect(self._unbroken))
        if collection.status and not collection.found_unreachable:
            raise DrillFailed(
                f"the collector {collection.ending.rstrip('.')}. If it needs a role of its own, give --collector-url"
            )

    def _run_killed(self, collector: CollectorProcess, lengths: dict[str, int]) -> Victim:
        plan, views = self._plan, self._killed
        model = _PACED_SYNTHETIC if plan.model == "synthetic" and plan.is_synthetic else plan.model

        def start() -> Command:
            return self._generate(views, model, "--shards=2")

        victim = Victim(start, views, self._meter(views), collector, lengths, self._stall_seconds)
        self.report.kills = victim.kills
        chance = random.Random(plan.seed)
        whole_job = [True] * plan.kills
        whole_job.insert(chance.randrange(plan.kills), False)
        if not victim.kill_in_turn(whole_job, chance, self._note):
            self.report.failures.append(
                f"the job was too short to kill {len(whole_job)} times in mid-call. "
                "Give it more prompts, a higher --max-tokens or fewer --kills"
            )
        self.report.keys_collected_during_job = views.keys()[0]
        model = plan.model  # the last kill was of the whole job, and what is left need not be slow
        victim.finish()
        return victim

    def _count_recoveries(self, victim: Victim, tokens: int) -> None:
        rows = self._killed.recoveries()
        spans = pairwise([*victim.positions, self._killed.position()])
        for kill, (start, end) in zip(victim.kills, spans, strict=True):
            recoveries = [row for row in rows if start < row.position <= end]
            kill.tokens_recovered = int(sum(row.tokens_recovered for row in recoveries))
        restarted = sum(row.calls_restarted for row in rows)
        self.report.note_recovery(self._meter(self._killed).generated, tokens, restarted)

    def _count_leaks(self, collector: CollectorProcess) -> None:
        collector.await_pass()
        collector.command.kill()
        left = [self._left_after_collection(views) for views in (self._killed, self._unbroken)]
        self.report.keys_collected = self._killed.keys()[0]
        self.report.note_leaks(sum(keys for keys, _ in left), sum(objects for _, objects in left))

    def _left_after_collection(self, views: DrillViews) -> tuple[int, int]:
        """A watching collector looks for orphans only now and then, so what it has left gets one full pass."""
        deadline = time.monotonic() + Retry().timeout
        while views.keys()[1] or views.stored_objects():
            self._wait(full_pass := self._collect(views))
            if not full_pass.found_unreachable or time.monotonic() > deadline:
                return views.keys()[1], views.stored_objects()
        return 0, 0

    def kill_all(self) -> None:
        for command in self._commands:
            command.kill()

    def abandon(self) -> None:
        """Nobody will continue these runs, so nothing of theirs should stay protected."""
        self.kill_all()
        with suppress(LedgerError), Ledger.connect(self._url, retry=Retry(timeout=0)) as ledger:
            for views in (self._unbroken, self._killed):
                wind_up(ledger.attach(views.run))
                self._note(f"Interrupted. To empty its store: prefix-ledger gc {views.run}")
