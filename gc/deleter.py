"""The only code that removes anything: condemn, delete what the answer lists, then say so."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from prefix_ledger.core.commands import Answer
from prefix_ledger.core.errors import refusal_from
from prefix_ledger.gc.high_water import HighWaterKeeper
from prefix_ledger.gc.memory import Memory, note_stuck
from prefix_ledger.gc.report import Report, add_kept, add_problem
from prefix_ledger.postgres.queries.runs import ExactName
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores.pack_reader import PACKS
from prefix_ledger.stores.run_folder import RunFolder

PAGE = 8192  # keys to a command, which bounds both memory and the time that the run's writers wait


class Deleter:
    """Counts into `report`. In a dry run it only counts."""

    def __init__(
        self,
        journal: Journal,
        run: ExactName,
        folder: RunFolder,
        high_water: HighWaterKeeper,
        memory: Memory,
        report: Report,
    ) -> None:
        self._journal, self._folder, self._memory, self._report = journal, folder, memory, report
        self._run, self._high_water = run, high_water

    def _send(self, op: str, keys: Collection[str]) -> list[Answer]:
        names, answers = list(keys), []
        for first in range(0, len(names), PAGE):
            (answer,) = self._journal.apply([{"op": op, "run": self._run, "keys": names[first : first + PAGE]}])
            if not answer["ok"]:
                raise refusal_from(answer)
            answers.append(answer)
        return answers

    def authorised(self, keys: Collection[str]) -> set[str]:
        """Those of the keys that the ledger allows to be deleted."""
        if self._report.dry_run:
            return set(keys)
        return set().union(*(answer["condemned"] for answer in self._send("condemn", keys)))

    def condemn(self, keys: Collection[str], *, again: Collection[str] = ()) -> set[str]:
        """What is authorised of `keys`, and of `again`, which were condemned before."""
        listed = self.authorised([*keys, *again])
        condemned = len(listed) - len(listed.intersection(again))
        self._report.keys_condemned += condemned
        add_kept(self._report, "protected", len(keys) - condemned)
        return listed

    def delete_keys(self, listed: Mapping[str, int | None], *, recorded_deleted: Collection[str] = ()) -> None:
        """Deletes authorised plain keys, given with their sizes where known."""
        unsized = [key for key, size in listed.items() if size is None]
        sizes = {**listed, **(self._folder.store.sizes(unsized) if unsized else {})}
        gone = self._delete(self._folder.delete_keys, sizes)
        note_stuck(self._memory.stuck_keys, listed, listed.keys() - gone)
        self.note_deleted([key for key in gone if key not in recorded_deleted])

    def delete_packs(self, packs: Mapping[str, Collection[str]]) -> None:
        """Deletes packs whose every member is authorised, each given with its keys that are not yet `deleted`."""
        sizes = self._folder.store.sizes([PACKS + pack for pack in packs]) if packs else {}
        gone = self._delete(self._folder.delete_packs, {pack: sizes.get(PACKS + pack) for pack in packs})
        note_stuck(self._memory.stuck_packs, packs, packs.keys() - gone)
        self.note_deleted([key for pack in gone for key in packs[pack]])
        for pack in gone:
            self._memory.member_counts.pop(pack, None)

    def delete_leftovers(self, sizes: Mapping[str, int]) -> None:
        """Deletes half-written packs, which no key can name."""
        self._delete(self._folder.delete_leftovers, sizes)

    def note_deleted(self, keys: Collection[str]) -> None:
        if not self._report.dry_run:
            self._send("deleted", keys)
        self._report.keys_freed += len(keys)

    def _delete(self, delete: Callable[[list[str]], dict[str, str]], sizes: Mapping[str, int | None]) -> list[str]:
        failed = {} if self._report.dry_run or not sizes else self._high_water.deleting(delete, list(sizes))
        if failed:
            name, reason = next(iter(failed.items()))
            add_problem(self._report, "delete_failed", f"{name!r} would not delete: {reason}", len(failed))
        gone = [name for name in sizes if name not in failed]
        self._report.bytes_freed += sum(sizes[name] or 0 for name in gone)
        return gone
