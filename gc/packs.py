"""Deciding when a whole pack may go: only once every key in its own index is condemned."""

from __future__ import annotations

from collections.abc import Mapping, Set

from prefix_ledger.core.errors import PayloadError, PayloadMissing
from prefix_ledger.gc.deleter import PAGE, Deleter
from prefix_ledger.gc.memory import Memory
from prefix_ledger.gc.report import Report, add_error
from prefix_ledger.postgres.queries.collector import CollectionQueries, RunStatus
from prefix_ledger.runtime.groups import in_groups
from prefix_ledger.runtime.threads import in_parallel
from prefix_ledger.stores.pack import Writer, member_keys, pack_writer, split_key
from prefix_ledger.stores.run_folder import RunFolder

PACKS_AT_ONCE = 256

_READERS = 8  # an object store takes tens of milliseconds for each index


def is_over(writer: Writer | None, run_status: RunStatus) -> bool:
    """Whether the ledger would refuse whatever this writer has yet to record."""
    if writer is None or writer.launch > run_status.launch:
        return False
    if writer.launch < run_status.launch or run_status.finished:
        return True
    return writer.incarnation < run_status.incarnations.get(writer.shard, 0)


class Packs:
    def __init__(
        self, queries: CollectionQueries, folder: RunFolder, deleter: Deleter, memory: Memory, report: Report
    ) -> None:
        self._queries, self._folder, self._deleter = queries, folder, deleter
        self._memory, self._report = memory, report

    def settle(self, listed: Mapping[str, set[str]], run_status: RunStatus) -> None:
        """Deletes those of the packs that can go. Each comes with the members that `condemn` has just listed."""
        counts = self._member_counts(list(listed))
        whole = {
            pack: members if len(listed[pack]) == count else sorted(listed[pack])
            for pack, count in counts.items()
            if count and len(listed[pack]) >= count and listed[pack].issuperset(members := member_keys(pack, count))
        }
        self._deleter.delete_packs(whole)
        unused = {
            pack: counts[pack]
            for pack, recorded in self._queries.uncondemned_members(counts.keys() - whole.keys()).items()
            if recorded <= (len(listed[pack]) if self._report.dry_run else 0)
        }
        # About a page of members at a time. A missing pack may have had any number.
        for group in in_groups(unused.items(), PAGE, lambda pack: PAGE // 8 if pack[1] is None else pack[1]):
            self._finish(dict(group), listed, run_status)

    def _finish(self, counts: Mapping[str, int | None], listed: Mapping[str, Set[str]], run_status: RunStatus) -> None:
        """For packs of which each member is either condemned or unrecorded."""
        ready: dict[str, tuple[list[str], list[str]]] = {}  # its members that still need an answer; those to record
        orphans: list[str] = []
        again: list[str] = []
        for pack, deleted in self._queries.condemned_members(counts).items():
            deleted = dict.fromkeys(sorted(listed[pack]), False) | deleted
            waiting = [key for key, is_deleted in deleted.items() if not is_deleted and split_key(key)]
            if (count := counts[pack]) is None:
                # A pass was cut short after its delete. Should the pack only be late, a listing will find it.
                self._deleter.note_deleted(waiting)
                continue
            unlisted = [key for key in member_keys(pack, count) if key not in listed[pack]]
            unrecorded = [key for key in unlisted if key not in deleted]
            if pack in self._memory.stuck_packs and not unrecorded:
                ready[pack] = [], waiting
            elif not unrecorded or is_over(pack_writer(pack), run_status):
                ready[pack] = unlisted, waiting + unrecorded
                orphans += unrecorded
                again += (key for key in unlisted if key in deleted)
        answered = self._deleter.condemn(orphans, again=again)
        self._deleter.delete_packs({pack: keys for pack, (asked, keys) in ready.items() if answered.issuperset(asked)})

    def _member_counts(self, packs: list[str]) -> dict[str, int | None]:
        """None where the store has no such pack. One whose index cannot be read is reported and left out."""
        known = self._memory.member_counts
        counts: dict[str, int | None] = {pack: known[pack] for pack in packs if pack in known}
        unread = [pack for pack in packs if pack not in counts]
        for pack, count in zip(unread, in_parallel(self._read_member_count, unread, _READERS), strict=True):
            if isinstance(count, int):
                counts[pack] = count
                self._memory.note_member_count(pack, count)
            elif isinstance(count, PayloadMissing):
                counts[pack] = None
            else:
                add_error(self._report, count)
        return counts

    def _read_member_count(self, pack: str) -> int | PayloadError:
        try:
            return len(self._folder.members(pack))
        except PayloadError as error:
            return error
