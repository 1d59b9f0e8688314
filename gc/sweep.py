"""One pass over one run: what an earlier pass left, then what has become collectable, then orphans."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath

from prefix_ledger.core.key_sets import keys_in
from prefix_ledger.gc.deleter import PAGE, Deleter
from prefix_ledger.gc.memory import Memory
from prefix_ledger.gc.packs import PACKS_AT_ONCE, Packs, is_over
from prefix_ledger.gc.report import Report, add_kept, add_problem
from prefix_ledger.postgres.queries.collector import NO_HORIZON, START, Candidates, CollectionQueries, Place, Undeleted
from prefix_ledger.runtime.groups import in_groups
from prefix_ledger.runtime.threads import in_background
from prefix_ledger.stores.pack import by_pack, split_key
from prefix_ledger.stores.run_folder import MARK, RunFolder, StoredObject

_PAGES_BEFORE_DELETING = 32  # a pack's members are spread over many, and it is quickest to settle when all are listed


class Stopped(Exception):
    """The collector was asked to stop."""


class _Held(Exception):
    """The run is under a hold, or no longer live."""


class Sweep:
    """`between_steps` is called wherever the pass may end, and raises Stopped to end it."""

    def __init__(
        self,
        queries: CollectionQueries,
        folder: RunFolder,
        deleter: Deleter,
        memory: Memory,
        report: Report,
        min_age: float,
        keep_for: float,
        between_steps: Callable[[], None],
    ) -> None:
        self._queries, self._folder, self._memory, self._report = queries, folder, memory, report
        self._deleter, self._between_steps = deleter, between_steps
        self._packs = Packs(queries, folder, self._deleter, memory, report)
        self._horizon = queries.horizon(min_age)
        self._kept_after = queries.horizon(keep_for)  # what was retired after this position stays
        self._run_status = queries.run_status(self._horizon)

    def run(self, *, always_list: bool) -> None:
        reason = None if self._horizon == NO_HORIZON else "min_age"
        try:
            if self._run_status.held:
                raise _Held
            self._finish_condemned()
            self._collect_candidates()
            self._collect_orphans_if_due(always_list)
        except _Held:
            reason = "hold"
        self._count_kept(reason)

    def _step(self) -> None:
        """Comes before each piece of work, so that a hold takes effect in mid-pass."""
        self._between_steps()
        self._run_status = self._queries.run_status(self._horizon)
        if self._run_status.held or not self._run_status.live:
            raise _Held

    def _settle(self, listed: dict[str, set[str]]) -> None:
        for packs in in_groups(listed.items(), PACKS_AT_ONCE):
            self._step()
            self._packs.settle(dict(packs), self._run_status)

    def _finish_condemned(self) -> None:
        after = ""
        while page := self._queries.undeleted(after, PAGE):
            self._step()
            after = page[-1].stem
            members = {row: split_key(row.stem) for row in page}
            for plain in in_groups(_with_sizes(row for row in page if not members[row]), PAGE):
                self._step()
                self._finish_plain_keys(dict(plain))
            self._settle({member[0]: set() for row, member in members.items() if member and not row.pack_in_use})

    def _finish_plain_keys(self, sizes: dict[str, int | None]) -> None:
        stuck = self._memory.stuck_keys & sizes.keys()
        listed = stuck | self._deleter.authorised([key for key in sizes if key not in stuck])
        self._deleter.delete_keys({key: size for key, size in sizes.items() if key in listed})

    def candidates(self) -> Iterator[Candidates]:
        """In pages, each found while the last is dealt with. A rollout's keys come together, to share a tombstone."""
        seconds: list[float] = []

        def search(after: Place) -> Candidates:
            started = time.monotonic()
            page = self._queries.collectable(self._horizon, after, PAGE, self._kept_after)
            seconds.append(time.monotonic() - started)
            return page

        page = search(START)
        while len(page.sizes) == PAGE:
            following = in_background(partial(search, page.last))
            try:
                yield page
                page = following.result()
            finally:
                following.abandoned = True
        if page.sizes:
            yield page
        self._memory.rest_after_search(sum(seconds))

    def _collect_candidates(self) -> None:
        packs: defaultdict[str, set[str]] = defaultdict(set)
        after = START
        for number, page in enumerate(self.candidates(), 1):
            self._step()
            sizes, after = self._with_terminal_rows(page, after), page.last
            listed = self._deleter.condemn(sizes)
            members, plain = by_pack(filter(listed.__contains__, sizes))
            for pack, keys in members.items():
                packs[pack].update(keys)
            self._deleter.delete_keys({key: sizes[key] for key in plain})
            if number % _PAGES_BEFORE_DELETING == 0:
                self._settle(packs)
                packs.clear()
        self._settle(packs)

    def _with_terminal_rows(self, page: Candidates, after: Place) -> dict[str, int | None]:
        """Leaves out the chunks that are all that the store has left of a live call."""
        terminals = set(page.terminals.values())
        missing = terminals - self._folder.present(terminals) if terminals else set()
        if not missing:
            return page.sizes
        # Since the page was read, a rollout may have ended and another collector taken its rows. That is no loss.
        again = self._queries.collectable(self._horizon, after, PAGE, self._kept_after)
        if lost := [row for row in again.terminals.values() if row in missing]:
            message = f"the store lacks the terminal row {min(lost)!r}, so the chunks that it replaced are kept"
            add_problem(self._report, "terminal_missing", message, len(lost))
            add_kept(self._report, "terminal_missing", len(lost))
        return {key: size for key, size in page.sizes.items() if page.terminals.get(key) not in missing}

    def _collect_orphans_if_due(self, always_list: bool) -> None:
        listing, report, run_status = self._memory.listing, self._report, self._run_status
        if always_list or listing.is_due(run_status):
            started, freed = time.monotonic(), report.bytes_freed
            earlier, report.problems = report.problems, {}
            try:
                self._collect_orphans()
                listing.note_done(run_status, started, found=report.bytes_freed > freed)
            finally:
                listing.problems, report.problems = report.problems, earlier
        for cause, problem in listing.problems.items():
            add_problem(report, cause, problem.message, problem.count)

    def _collect_orphans(self) -> None:
        before = self._run_status
        for objects in in_groups(self._folder.objects(), PAGE):
            self._step()
            over = [found for found in objects if is_over(found.writer, before)]
            self._deleter.delete_leftovers({found.name: found.size for found in over if found.kind == "leftover"})
            # A plain file does not say who wrote it, so no writer at all may have been alive while it was listed.
            now = self._run_status
            self._collect_plain_files(objects, before.finished and now.finished and before.launch == now.launch)
            packs = self._queries.untracked_packs([found.name for found in over if found.kind == "pack"])
            self._settle({pack: set() for pack in packs})

    def _collect_plain_files(self, objects: Sequence[StoredObject], writers_are_over: bool) -> None:
        sizes = {found.name: found.size for found in objects if found.kind == "plain"}
        untracked = self._queries.untracked_keys(sizes)
        written_late = {key for key, deleted in untracked.items() if deleted}
        orphans = self._outside_other_runs(untracked.keys() - written_late) if writers_are_over else []
        listed = self._deleter.condemn(orphans, again=sorted(written_late))
        self._deleter.delete_keys({key: sizes[key] for key in sorted(listed)}, recorded_deleted=written_late)

    def _outside_other_runs(self, keys: Iterable[str]) -> list[str]:
        """Someone may have put another run's store inside this run's folder. Its mark gives it away."""
        marks = {key: [f"{folder}/{MARK}" for folder in PurePosixPath(key).parents[:-1]] for key in sorted(keys)}
        wanted = sorted({mark for above in marks.values() for mark in above})
        found = self._folder.store.sizes(wanted) if wanted else {}
        return [key for key, above in marks.items() if found.keys().isdisjoint(above)]

    def _count_kept(self, reason: str | None) -> None:
        """`reason` is what keeps the keys that are collectable and were not looked at."""
        report = self._report
        condemned, freed = (report.keys_condemned, report.keys_freed) if report.dry_run else (0, 0)
        add_kept(report, "awaiting_delete", self._queries.count_condemned() + condemned - freed)
        if reason == "hold":
            add_kept(report, reason, self._queries.count_collectable())
            return
        if reason:
            add_kept(report, reason, self._queries.count_young(self._horizon))
        if self._kept_after != NO_HORIZON:
            add_kept(report, "keep_for", self._queries.count_kept(self._horizon, self._kept_after))


def _with_sizes(rows: Iterable[Undeleted]) -> Iterator[tuple[str, int | None]]:
    """Where the size is None, the store is asked."""
    for row in rows:
        for key in keys_in({row.stem: row.bitmap}):
            yield key, row.bytes if key == row.stem else None
