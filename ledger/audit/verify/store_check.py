"""Reading back every protected payload. It never writes to the store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

from prefix_ledger.audit.admin.lost_history import require_whole_history
from prefix_ledger.audit.history.source import History
from prefix_ledger.audit.verify.custody import Calls, Custody
from prefix_ledger.core.errors import PayloadError, UsageError, WrongStore
from prefix_ledger.core.state import Key, RunState
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import RunRecord
from prefix_ledger.runtime.groups import in_groups
from prefix_ledger.stores import chains
from prefix_ledger.stores.pack import split_key
from prefix_ledger.stores.payload import Payload, TokenDigest
from prefix_ledger.stores.registry import open_folder

_LEAST_BYTES = 2**14  # what a key counts for at least, so that a batch has at most 4,096
_BATCH_BYTES = 64 * 2**20
_ASSUMED_BYTES = 2**18  # of a key whose size the ledger was not told
_PAYLOAD_MAGIC = b"PLTK"


@dataclass
class StoreCheck:
    """Each key is proved by its digest, or is intact as far as can be told without one, or is bad."""

    proved: int = 0
    intact: int = 0
    bad: dict[str, str] = field(default_factory=dict)


@dataclass
class _Version:
    """A rollout as it lives now, or as the redo log or one checkpoint holds it."""

    calls: Calls
    complete: bool


def check_store(history: History, state: RunState, custody: Custody, *, marked: bool) -> StoreCheck:
    """`marked` says that the folder is known to have had the run's marker file, so one without it is not mounted."""
    if state.store is None:
        raise UsageError(f"run {history.run!r} was started without a store")
    result = StoreCheck()
    total = len(custody.holders)
    if not total:
        return result
    with open_folder(state.store, history.run) as folder:
        try:
            folder.check(history.uid)
        except WrongStore as error:
            if marked or "expected" in error.details:
                raise
        groups = (({name: state.keys[name] for name in names}, each) for names, each in _groups(state, custody))
        for batch in in_groups(groups, _BATCH_BYTES, lambda group: _weight(group[0])):
            stored = folder.read(key.key for keys, _ in batch for key in keys.values())
            for keys, versions in batch:
                _check_together(keys, versions, stored, result)
            history.progress(result.proved + result.intact + len(result.bad), total)
    return result


def check_history(database: Database, run: RunRecord) -> None:
    """Raises HistoryRewound if the store has seen events that the log lacks, even where no key is protected."""
    if run.store is not None and run.mode == "live":
        with open_folder(run.store, run.name) as folder, suppress(WrongStore):
            folder.check(run.uid)  # whether a folder without the marker is a fault is for `check_store` to say
            require_whole_history(database, run.name, folder)


def _groups(state: RunState, custody: Custody) -> Iterator[tuple[list[str], list[_Version]]]:
    """Gives the keys in the groups that must be checked together: one shard's state, or all of one rollout's."""
    for saved in custody.saved.values():
        yield from (([key], []) for key in saved.states)
    retired = {entry.rollout: entry for entry in state.redo_log()}
    for name in dict.fromkeys([*custody.live, *custody.redo_log, *state.captures]):
        versions = [
            _Version(custody.saved[number].rollouts[name], capture.completed is not None)
            for number, capture in state.captures.get(name, {}).items()
        ]
        if name in custody.live:
            versions.append(_Version(custody.live[name], state.rollouts[name].completed is not None))
        if name in custody.redo_log:
            versions.append(_Version(custody.redo_log[name], retired[name].completed is not None))
        yield [key for version in versions for keys in version.calls.values() for key in keys], versions


def _weight(keys: Mapping[str, Key]) -> int:
    return sum(max(key.bytes or _ASSUMED_BYTES, _LEAST_BYTES) for key in keys.values())


def _check_together(keys: dict[str, Key], versions: list[_Version], stored: chains.Stored, result: StoreCheck) -> None:
    checker = _Checker(keys, stored)
    for key in keys.values():
        checker.read(key)
    for version in versions:
        checker.check_terminal_rows(version)
    for prefix in {held for version in versions for held in version.calls.values()}:
        checker.check_prefix(prefix)
    proved = len(checker.proved - checker.bad.keys())
    result.proved += proved
    result.intact += len(keys) - proved - len(checker.bad)
    result.bad.update(checker.bad)


class _Checker:
    def __init__(self, keys: Mapping[str, Key], stored: chains.Stored) -> None:
        self._keys, self._stored = keys, stored
        self._payloads: dict[str, Payload] = {}
        self._prompts: dict[str, chains.Pieces] = {}  # by admission, which covers the prompt
        self.proved: set[str] = set()
        self.bad: dict[str, str] = {}

    def read(self, key: Key) -> None:
        name, data = key.key, self._stored[key.key]
        if isinstance(data, PayloadError):
            self.bad[name] = f"payload {name!r} cannot be read: {data.message}"
        elif key.kind == "state":
            if sha256(data).hexdigest() == key.digest:
                self.proved.add(name)
            else:
                self.bad[name] = f"the shard state {name!r} does not match its digest"
        elif split_key(name) is None and not data.startswith(_PAYLOAD_MAGIC):
            # Another writer's own format: the digest is over tokens that only that writer can find in it.
            if key.bytes not in (None, len(data)):
                self.bad[name] = f"payload {name!r} has {len(data)} bytes, where the ledger has {key.bytes}"
        else:
            try:
                self._payloads[name] = payload = chains.decoded(name, self._stored)
            except PayloadError as error:
                self.bad[name] = error.message
                return
            if (end := payload.offset + len(payload.ids)) != key.tokens:
                self.bad[name] = f"payload {name!r} ends at token {end}, where the ledger has {key.tokens}"

    def check_terminal_rows(self, version: _Version) -> None:
        last = (self._keys[held[-1]] for held in version.calls.values())
        rows = {key.call or "": key for key in last if key.kind == "terminal"}
        readable = {call: key for call, key in rows.items() if key.key in self._payloads}
        if all(key.key in self.proved for key in readable.values()) and not version.complete:
            return
        expected = {call: chains.Expected([key.key], key.tokens, key.digest) for call, key in readable.items()}
        for call, found in chains.terminal_rows(expected, self._stored).items():
            key = rows[call]
            if isinstance(found, chains.TerminalRow):
                self.proved.add(key.key)
                self._prompts[key.admission] = found.prompt
            elif not self._excused(key, found, rows, version.complete):
                self.bad[key.key] = (
                    f"{found.message} (the key {key.key!r})" if "base" in found.details else found.message
                )

    def _excused(self, key: Key, error: PayloadError, rows: Mapping[str, Key], complete: bool) -> bool:
        """Says whether the fault lies in the call that this row's prompt builds on, which is bad or was restarted."""
        prompt = self._payloads[key.key].prompt
        if prompt is None or prompt.base is None:
            return False
        base = rows.get(prompt.base)
        if base is None:
            return not complete
        return "base" in error.details or (not complete and prompt.base_digest not in (None, base.digest))

    def check_prefix(self, prefix: tuple[str, ...]) -> None:
        """A chunk's digest covers a prompt that no chunk holds, so it is proved only beside its terminal row."""
        first = self._keys[prefix[0]]
        if first.kind != "chunk":
            return
        prompt = self._prompts.get(first.admission)
        digest, offset = None if prompt is None else TokenDigest(prompt.joined()), 0
        for name in prefix:
            payload = self._payloads.get(name)
            if payload is not None and payload.offset != offset:
                self.bad[name] = f"payload {name!r} starts at token {payload.offset}, where the ledger has {offset}"
            if payload is None or name in self.bad:
                digest = None
            elif digest is not None:
                digest.update(payload.ids)
                if digest.hexdigest() == self._keys[name].digest:
                    self.proved.add(name)
                else:
                    self.bad[name], digest = f"payload {name!r} does not match its digest", None
            offset = self._keys[name].tokens
