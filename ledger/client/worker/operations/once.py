"""Running a function once for a rollout, and giving its stored result from then on."""

from __future__ import annotations

import hashlib
import inspect
import logging
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefix_ledger.client import arguments
from prefix_ledger.client.restore.settings import Settings
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.client.worker.operations import attempts, find
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.state import RolloutState
from prefix_ledger.client.worker.writer import ShardWriter, raise_first
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.digests import canonical_json
from prefix_ledger.core.once_format import MAX_NAME_BYTES, StoredResult, call_name, last_results, result_name
from prefix_ledger.stores import chains
from prefix_ledger.stores.payload import Payload, PromptPart, TokenDigest, encode_payload

_log = logging.getLogger("prefix_ledger")


@dataclass(slots=True)
class _Write:
    rollout: RolloutState
    name: str
    result: StoredResult
    settings: dict[str, str] | None
    error: errors.LedgerError | None = None


def once(
    writer: ShardWriter,
    name: str,
    rollouts: Sequence[RolloutState],
    compute: Callable[[list[RolloutState]], Any],
    settings: Settings | None,
) -> Steps[list[Any]]:
    """`compute` gets the rollouts that have no valid result, and gives a value for each, or an awaitable of those."""
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise errors.UsageError(f"a result's name must be 1 to {MAX_NAME_BYTES} bytes of printable text")
    for rollout in rollouts:
        writer.require_usable(None if rollout.completed else rollout)
    if settings:
        yield from _forget_those_of_other_settings(writer, name, rollouts, settings)
    known = {each: result for each in rollouts if (result := each.results.get(name))}
    found, damaged = yield from stored_results(writer, {each: [name] for each in rollouts if each not in known})
    known.update({rollout: results[name] for rollout, results in found.items()})
    if damaged:
        _log.warning("the stored result %r of %d rollouts is damaged, so it is computed again", name, len(damaged))
        for rollout in damaged:
            writer.unreadable_results.setdefault(rollout.name, set()).add(call_name(name))
        yield from reopen(writer, damaged, "a result is damaged")
    if missing := [each for each in dict.fromkeys(rollouts) if each not in known]:
        known.update((yield from _compute(writer, name, missing, compute, settings)))
        for rollout in missing:
            writer.unreadable_results.get(rollout.name, set()).discard(call_name(name))
    for rollout, result in known.items():
        if result.inner:
            rollout.inside_results.setdefault(len(rollout.calls), []).extend(result.inner)
    return [known[rollout].value for rollout in rollouts]


def _forget_those_of_other_settings(
    writer: ShardWriter, name: str, rollouts: Sequence[RolloutState], settings: Settings
) -> Steps[None]:
    """Only an earlier launch's result is compared, and only once. Within a launch, a function runs once."""
    call = call_name(name)
    unchecked = [each for each in dict.fromkeys(rollouts) if call not in each.compared]
    yield from find.load_terminal_rows(writer, [each for each in unchecked if each.completed or call in each.left])
    changed = []
    for rollout in unchecked:
        row = (rollout.terminal_rows or {}).get(call)
        recorded = row and row.ending.get("meta")
        if recorded and recorded["launch"] < writer.run.launch and (names := settings.changed_from(recorded["reads"])):
            changed.append(rollout)
            writer.warn_once("settings", f"result {name!r} is computed again, because {names[0][:60]!r} has changed")
        else:
            rollout.compared.add(call)
    if changed:
        yield from reopen(writer, changed, "a setting has changed")
    for rollout in changed:
        (rollout.terminal_rows or {}).pop(call, None)
        rollout.results.pop(name, None)
        writer.unreadable_results.setdefault(rollout.name, set()).add(call)  # should the function now fail


def reopen(writer: ShardWriter, rollouts: list[RolloutState], reason: str) -> Steps[None]:
    """Lets those that are complete take another result."""

    def start_next(sender: Sender, listed: list[RolloutState]) -> None:
        attempts.start_next(sender, (rollout for rollout in listed if rollout.completed), reason)

    yield from writer.do(start_next, rollouts, gated=True)


def _compute(
    writer: ShardWriter,
    name: str,
    rollouts: list[RolloutState],
    compute: Callable[[list[RolloutState]], Any],
    settings: Settings | None,
) -> Steps[dict[RolloutState, StoredResult]]:
    for rollout in rollouts:
        if rollout.completed:
            raise errors.RolloutComplete(f"{rollout.name!r} is complete, and has no result {name!r}")
        writer.require_usable(rollout)
    calls = [_sealed(rollout, rollout.default_calls()) for rollout in rollouts]
    asked = [rollout.asked_calls() for rollout in rollouts]
    bound = [_identities(rollout, its_calls) for rollout, its_calls in zip(rollouts, calls, strict=True)]
    if settings:
        settings.note_before_the_call()
    values = compute(rollouts)
    if inspect.isawaitable(values):
        values = yield values
    reads = settings.record_after_the_call() if settings else None
    writes = []
    for rollout, value, earlier, before, identities in zip(rollouts, values, calls, asked, bound, strict=True):
        inner = _sealed(rollout, (call for call in rollout.asked_calls() if call not in before))
        digest = _digest(identities | _identities(rollout, inner))
        with arguments.naming(f"result {name!r} of {rollout.name!r}"):
            writes.append(_Write(rollout, name, StoredResult.of(value, earlier, inner, digest), reads))
    yield from writer.do_with_the_store(_write, writes, gated=True)
    raise_first(writes)
    return {write.rollout: write.result for write in writes}


def _sealed(rollout: RolloutState, calls: Iterable[str]) -> list[str]:
    """A call that is still running, in another task, has given the function nothing to depend on."""
    return [name for name in calls if (call := rollout.calls.get(name)) is None or call.result]


def _identities(rollout: RolloutState, calls: Iterable[str]) -> dict[str, list[str | None]]:
    """How each call was asked for, and what it generated."""

    def identity(name: str) -> list[str | None]:
        if (call := rollout.calls.get(name)) is not None:
            return [call.terms.admission, call.durable_digest]
        row = (rollout.terminal_rows or {}).get(name)
        return [] if row is None else [row.admission, row.digest]

    return {name: identity(name) for name in calls}


def _digest(value: object) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()


def _with_its_calls(rollout: RolloutState, result: StoredResult) -> StoredResult | None:
    """None if any call that the result is bound to has changed."""
    if result.earlier is None:
        return result if result.calls_digest == _digest(list(_identities(rollout, result.calls).values())) else None
    # They are the first that this attempt has asked for. If it asks in another order, they are the first in the ledger.
    in_the_ledger = (name for name in rollout.terminal_rows or () if result_name(name) is None)
    for order in (_sealed(rollout, rollout.default_calls()), in_the_ledger):
        calls = [*[name for name in order if name not in result.inner][: result.earlier], *result.inner]
        if result.calls_digest == _digest(_identities(rollout, calls)):
            return result._replace(calls=calls)
    return None


def stored_results(
    writer: ShardWriter, names: Mapping[RolloutState, Collection[str]]
) -> Steps[tuple[dict[RolloutState, dict[str, StoredResult]], list[RolloutState]]]:
    """Those of these results that earlier attempts left and that still hold, and the rollouts with a damaged one."""
    yield from find.load_terminal_rows(writer, names)
    rows = {
        (rollout, name): row
        for rollout in names
        for name in names[rollout]
        if (row := (rollout.terminal_rows or {}).get(call_name(name)))
    }
    if not rows:
        return {}, []
    outdated = yield from offload(writer.run.outdated)
    doubtful = {rollout for (rollout, _), row in rows.items() if row.recorded in outdated and outdated.spares_tools}
    others = {
        (each, row.call): row
        for each in doubtful
        for row in (each.terminal_rows or {}).values()
        if result_name(row.call)
    }
    stored = yield from writer.run.read(list({row.key: None for row in (*rows.values(), *others.values())}))
    inner: dict[RolloutState, set[str]] = {rollout: set() for rollout in doubtful}
    for (rollout, _), row in others.items():
        inner[rollout].update(result.inner if (result := _decoded(row, stored)) else ())
    found: dict[RolloutState, dict[str, StoredResult]] = {}
    damaged = []
    for (rollout, name), row in rows.items():
        if (result := _decoded(row, stored)) is None:
            damaged.append(rollout)
        elif valid := _with_its_calls(rollout, result) or (result if rollout.completed else None):
            if row.recorded in outdated:
                if not (outdated.spares_tools and _has_later_turns(rollout, row.call, {*valid.calls, *inner[rollout]})):
                    continue
                kept = f"result {name!r} of {rollout.name!r} is of the old fingerprint, but a later turn rests on it"
                writer.warn_once("outdated", f"{kept}, so it stays. To give up such work, restart with forward=False")
            found.setdefault(rollout, {})[name] = valid
    if found:
        yield from writer.do(_note_valid, list(found.items()))
    return found, damaged


def _decoded(row: Any, stored: chains.Stored) -> StoredResult | None:
    """None if it is damaged."""
    checked = chains.terminal_rows({row.call: chains.Expected([row.key], row.tokens, row.digest)}, stored)[row.call]
    return None if isinstance(checked, errors.PayloadError) else StoredResult.from_words(checked.prompt.joined())


def _has_later_turns(rollout: RolloutState, call: str, not_turns: Collection[str]) -> bool:
    """`not_turns` are its own calls, which may have been generated again, and those made inside any result."""
    return call not in last_results([name for name in rollout.left.copy() if name not in not_turns])


def _note_valid(sender: Sender, found: list[tuple[RolloutState, dict[str, StoredResult]]]) -> None:
    for rollout, results in found:
        rollout.results = results | rollout.results


def load_results(writer: ShardWriter, rollouts: Sequence[RolloutState]) -> Steps[None]:
    """Adds to each rollout's `results` those that it has not asked for. One that is out of date is left out."""
    yield from find.load_terminal_rows(writer, [each for each in rollouts if each.completed])
    left = {each: set(filter(None, map(result_name, each.terminal_rows or each.left.copy()))) for each in rollouts}
    unasked = {rollout: names - rollout.results.copy().keys() for rollout, names in left.items()}
    yield from stored_results(writer, {rollout: sorted(names) for rollout, names in unasked.items() if names})


def _write(sender: Sender, writes: list[_Write]) -> Task[None]:
    """Of callers that computed the same result at once, the first is stored and all get that."""
    first: dict[tuple[RolloutState, str], _Write] = {}
    for write in filter(_is_needed, writes):
        first.setdefault((write.rollout, write.name), write)
    words = [write.result.to_words() for write in first.values()]
    rows = (Payload(0, array("I"), array("d"), [], {}, PromptPart(None, None, 0, each)) for each in words)
    upload = yield from sender.upload("terminal", map(encode_payload, rows))
    sent: list[tuple[_Write, str]] = []
    commands: list[Command] = []
    for write, its_words, key, size in zip(first.values(), words, upload.keys, upload.sizes, strict=False):
        if _is_needed(write):
            sent.append((write, key))
            commands += _commands(sender, write, its_words, key, size)
        else:
            sender.discard(key)

    def settle(answers: list[Answer]) -> None:
        for (write, key), begun, sealed in zip(sent, answers[::2], answers[1::2], strict=True):
            if sealed["ok"]:
                write.rollout.results[write.name] = write.result
            else:
                write.error = sender.refused(sealed if begun["ok"] else begun, write.rollout, key)

    sender.send(commands, settle)
    upload.raise_if_failed()
    for write in writes:
        write.result = write.rollout.results.get(write.name, write.result)
        write.error = first.get((write.rollout, write.name), write).error or write.rollout.over


def _is_needed(write: _Write) -> bool:
    return write.rollout.over is None and write.name not in write.rollout.results


def _commands(sender: Sender, write: _Write, words: array[int], key: str, size: int) -> tuple[Command, Command]:
    call = call_name(write.name)
    restart = "the stored result is out of date or damaged" if call in write.rollout.left else None
    asked = {"admission": write.result.calls_digest, "prompt_tokens": len(words), "max_tokens": 1, "restart": restart}
    # Version 0, because no weights made it. So no open checkpoint can refuse the `seal` and leave the call running.
    row = {"key": key, "bytes": size, "tokens": 0, "digest": TokenDigest(words).hexdigest(), "weight_version": 0}
    ending: dict[str, Any] = {"prefix_tokens": 0, "prefix_digest": None, "finish_reason": "stop"}
    if write.settings:  # not in the payload, so that the same value under other settings ends no redo
        ending["meta"] = {"launch": sender.run.launch, "reads": write.settings}
    return (
        sender.command("begin", write.rollout, call=call, **asked, meta={"result": write.name}),
        sender.command("seal", write.rollout, call=call, **row, **ending),
    )
