"""NeMo Gym's staging sink, staging source and capture ledger, on a run of the ledger. See docs/guides/nemo-gym.md."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

try:
    from nemo_gym.token_id_capture.fingerprint import FINGERPRINT_VERSION, assistant_fingerprint, conversation_digest
    from nemo_gym.token_id_capture.lineage import RolloutLineage
    from nemo_gym.token_id_capture.protocols import LineageMatch, LineageResolution
    from nemo_gym.token_id_capture.records import ParentResolutionStatus
    from nemo_gym.token_id_capture.staging import records
except ModuleNotFoundError as missing:
    raise ImportError("This needs NeMo Gym: on Python 3.13, install prefix-ledger with the extra `gym`") from missing

from prefix_ledger.client import arguments
from prefix_ledger.client.link import Link, RunLink
from prefix_ledger.client.sync_async import awaited, blocking, leaving, offload, to_thread
from prefix_ledger.core import errors
from prefix_ledger.integrations.gym import payloads
from prefix_ledger.integrations.gym.commands import Write, superseded
from prefix_ledger.integrations.gym.payloads import Extras
from prefix_ledger.integrations.gym.rows import ATTEMPT_CALL, GymAttempt, Kind, Row
from prefix_ledger.integrations.gym.writer import RowWriter, look
from prefix_ledger.postgres.queries.runs import get_run
from prefix_ledger.postgres.queries.sealed_calls import Rows, SealedCalls
from prefix_ledger.runtime.retry import Retry
from prefix_ledger.stores import chains
from prefix_ledger.stores.payload import Payload, PromptPart, TokenDigest

__all__ = ["CaptureLedger", "Extras", "StagingSink", "StagingSource", "rollout_name"]


def rollout_name(rollout_id: str) -> str:
    """The ledger's name for a Gym rollout, which is the same in every attempt: `r7-a2` is `r7`."""
    return GymAttempt.named(rollout_id).rollout


class _Endpoint:
    def __init__(self, run: str, *, shard: str = "gym", url: str | None = None, launch: int | None = None) -> None:
        """Serves one launch of a run that is started: `launch`, else the current one.

        A rollout that nobody has admitted gets `shard` as its home. `url` is as for `Ledger.connect`.
        """
        link = Link(url, Retry(), poll_seconds=1.0)
        try:
            record = get_run(link.database, run)
            self._run = RunLink(link, record, record.launch if launch is None else arguments.number("launch", launch))
            self._run.require_current()
            self._run.folder()
        except BaseException:
            link.close()
            raise
        self._calls, self._shard = SealedCalls(link.database, record.id), shard
        self._writers: dict[int, RowWriter] = {}  # by process, because a fork has none of its parent's threads

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._run.name!r}, launch={self._run.launch})"

    def __reduce__(self) -> tuple[Any, ...]:
        run = self._run
        return partial(type(self), run.name, shard=self._shard, url=run.link.database.url, launch=run.launch), ()

    def _writer(self) -> RowWriter:
        pid = os.getpid()
        return self._writers.get(pid) or self._writers.setdefault(pid, RowWriter(self._run, self._calls, self._shard))

    def _close(self) -> None:
        if writer := self._writers.pop(os.getpid(), None):
            writer.close()
        self._run.link.close()


class _BlockingEndpoint(_Endpoint):
    def close(self) -> None:
        blocking(offload)(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        blocking(leaving)(exception[0], offload(self._close))


class StagingSink(_BlockingEndpoint):
    """For `install_capture` in a generation worker. Threads may share one, and then share packs and transactions."""

    def stage(
        self, record: records.StagedCallRecord, *, attachments: Mapping[str, Any] | None = None
    ) -> records.StageResult:
        """Returns once the call is durable and protected. Attachments are bytes, or arrays of numbers."""
        return self._stage(record, attachments)

    def _stage(
        self, record: records.StagedCallRecord, attachments: Mapping[str, Any] | None, *notes: Row
    ) -> records.StageResult:
        try:
            attempt = GymAttempt.named(record.rollout_id)
            rows = [*payloads.staged_rows(attempt, record, attachments or {}), *notes]
            self._writer().submit(Write(attempt, record.model_call_id, rows)).result()
        except errors.LedgerError as error:
            return records.StageResult(ok=False, error=f"{error.code}: {error}")
        return records.StageResult(ok=True, staging_key=record.staging_key)


class StagingSource(_BlockingEndpoint):
    """Reads the staged calls of live rollouts, checked against the ledger's counts and digests."""

    def fetch(self, staging_keys: list[str]) -> list[records.StagedCallBaseSnapshot]:
        """One snapshot for each key, in order. If any is not staged, `PayloadMissing` names them."""
        rows = self._staged(staging_keys)
        return [payloads.snapshot(row.meta, *found) for row, found in zip(rows, self._read(rows), strict=True)]

    def fetch_extras(self, staging_keys: list[str]) -> list[Extras]:
        """The extras and attachments of each key, in order."""
        having = [key for key, row in zip(staging_keys, self._staged(staging_keys), strict=True) if row.meta["extras"]]
        found = dict(zip(having, self._read(self._staged(having, "extras")), strict=True))
        return [payloads.unpacked(found[key][1].ids) if key in found else Extras(None, {}) for key in staging_keys]

    def _staged(self, staging_keys: Sequence[str], kind: Kind = "tokens") -> list[Any]:
        wanted = []
        for key in staging_keys:
            rollout_id, _, model_call_id = key.partition("/")
            attempt = GymAttempt.named(rollout_id)
            wanted.append((attempt.rollout, attempt.call(kind, model_call_id)))
        if not wanted:
            return []
        rows = blocking(offload)(self._calls.named, {rollout for rollout, _ in wanted}, {call for _, call in wanted})
        blocking(offload)(self._run.require_current)
        found = {(row.rollout, row.call): row for row in rows}
        if absent := [key for key, name in zip(staging_keys, wanted, strict=True) if name not in found]:
            raise errors.PayloadMissing(
                f"{len(absent)} of the calls are not staged, such as {absent[0]!r}. They never were, or their rollout "
                "has since been retried, retired, or restored from an earlier checkpoint",
                {"keys": absent},
            )
        return [found[name] for name in wanted]

    def _read(self, rows: Rows) -> list[tuple[Payload, PromptPart]]:
        stored = blocking(self._run.read)([row.key for row in rows])
        found = [chains.decoded_terminal(row.key, stored) for row in rows]
        for row, (payload, prompt) in zip(rows, found, strict=True):
            chains.verify([payload], TokenDigest(prompt.ids), chains.Expected([row.key], row.tokens, row.digest))
        return found


class CaptureLedger(_Endpoint):
    """For the setting `token_id_capture.lineage_store`. It caches nothing, so any number of processes may serve."""

    async def record(self, commit: records.CaptureLedgerCommit) -> None:
        """A repeat changes nothing. Other contents under the same `model_call_id` are a `UsageError`."""
        await awaited(self._writer().submit(await to_thread(_recording, commit)))

    async def record_failure(self, rollout_id: str, model_call_id: str, reason: str) -> None:
        attempt = GymAttempt.named(rollout_id)
        failure = records.ManifestFailure(model_call_id=model_call_id, reason=reason).model_dump(mode="json")
        row = Row.note(attempt.failure_call(model_call_id, reason), {"failure": failure})
        await awaited(self._writer().submit(Write(attempt, model_call_id, [row])))

    async def manifest(self, rollout_id: str) -> dict[str, Any]:
        notes = await to_thread(self._notes, rollout_id, ["record", "failure"])
        manifest: dict[str, Any] = records.RolloutManifest(
            rollout_id=rollout_id,
            records=[note["record"] for note in notes if "record" in note],
            failures=[note["failure"] for note in notes if "failure" in note],
        ).model_dump(mode="json")
        return manifest

    async def has_rows(self, rollout_id: str) -> bool:
        return bool(await to_thread(self._notes, rollout_id, ["record", "failure"]))

    async def resolve(self, rollout_id: str, request_items: list[dict[str, Any]]) -> LineageResolution:
        return await to_thread(self._resolve, rollout_id, request_items)

    async def complete(self, rollout_id: str, meta: Mapping[str, Any] | None = None) -> None:
        """Ends this attempt's capture, so that `run.completed()` lists the rollout, after a restore too.

        It is no part of Gym's protocol. The trajectory's `meta` is this one with `rollout_id` added.
        """
        await to_thread(self._complete, GymAttempt.named(rollout_id), meta or {})

    def is_process_shared(self) -> bool:
        return True

    async def close(self) -> None:
        await to_thread(self._close)

    def _notes(self, rollout_id: str, kinds: list[Kind], **fields: str) -> list[dict[str, Any]]:
        attempt = GymAttempt.named(rollout_id)
        rows = self._calls.starting_with(attempt.rollout, [attempt.call(kind) for kind in kinds], fields)
        self._run.require_current()
        return [row.meta for row in rows]

    def _resolve(self, rollout_id: str, items: list[dict[str, Any]]) -> LineageResolution:
        if fingerprint := assistant_fingerprint(items):
            notes = self._notes(rollout_id, ["record"], fingerprint=fingerprint)
            notes = [note for note in notes if note["record"]["fingerprint_version"] == FINGERPRINT_VERSION]
            if len(notes) == 1 and _is_continued(notes[0], items):
                return LineageResolution(ParentResolutionStatus.RESOLVED, match=_match(notes[0]))
        status, _, reason = RolloutLineage().resolve_node(items)  # Gym's own words for having no parent
        return LineageResolution(status, reason=reason)

    def _complete(self, attempt: GymAttempt, meta: Mapping[str, Any]) -> None:
        seen = look(self._calls, {attempt.rollout}).get(attempt.rollout)
        self._run.require_current()
        if seen is None or seen.gym_attempt is None:
            raise errors.UnknownRollout(f"no live rollout has a captured call of {attempt.rollout_id!r}")
        if seen.gym_attempt != attempt.number:
            raise superseded(attempt, seen.gym_attempt)
        calls = [call for call in seen.calls if call == ATTEMPT_CALL or call.startswith(attempt.prefix)]
        told = arguments.as_json({**meta, "rollout_id": attempt.rollout_id})
        blocking(self._run.send)("complete", rollout=attempt.rollout, attempt=seen.attempt, calls=calls, meta=told)


def _recording(commit: records.CaptureLedgerCommit) -> Write:
    """Of the conversation, only digests are kept."""
    attempt, record, asked = GymAttempt.named(commit.rollout_id), commit.record, commit.request_items
    note = {
        "record": record.model_dump(mode="json"),
        "staging_chain": list(commit.staging_chain),
        "fingerprint": assistant_fingerprint([*asked, *commit.response_items]),
        "context_len": len(asked),
        "context_digest": conversation_digest(asked),
    }
    row = Row.note(attempt.call("record", record.model_call_id), note, record.weight_version)
    return Write(attempt, record.model_call_id, [row], unless_failed=True)


def _is_continued(note: Mapping[str, Any], items: list[dict[str, Any]]) -> bool:
    context = items[: note["context_len"]]
    return len(context) == note["context_len"] and bool(conversation_digest(context) == note["context_digest"])


def _match(note: Mapping[str, Any]) -> LineageMatch:
    record = note["record"]
    return LineageMatch(
        model_call_id=record["model_call_id"],
        cumulative_token_ids=(),
        digest=record["cumulative_hash"],
        staging_chain=tuple(note["staging_chain"]),
        prev_len=record["cum_len"],
        chain_hash=record["chain_hash"],
    )
