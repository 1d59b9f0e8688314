"""Bugs to plant in the real code, to show that the simulator notices them."""

import functools
import importlib
import inspect
from contextlib import contextmanager
from types import CodeType
from typing import NamedTuple


class Bug(NamedTuple):
    function: str  # module:qualified name
    sound: str
    broken: str
    seed: int = 0  # one that catches it


BUGS = {
    # The rules
    "checkpoints-protect-nothing": Bug(
        "core.state:RunState.is_protected",
        "key.died is None or bool(self.checkpoints_holding(key))",
        "key.died is None",
    ),
    "revived-key-forgets-earlier-lives": Bug(
        "core.effects:_hand_to_call", "key.earlier = [*(key.earlier or ()), key.born, key.died]", "pass"
    ),
    "retire-skips-the-capture": Bug("core.effects:_retire", "_capture(state, rollout)", "pass", seed=20),
    "retired-on-every-branch": Bug("core.state:RunState.is_retired", "map(self.in_lineage,", "map(bool,"),
    "zombies-are-not-fenced": Bug(
        "core.rules.checks:current_launch", "launch != state.launch", "launch > state.launch"
    ),
    "newer-weights-enter-a-checkpoint": Bug("core.rules.calls:_check_payload", ", saved) and", ", saved + 1) and"),
    "holds-are-ignored": Bug("core.rules.collection:condemn", "if state.holds:", "if False:", seed=3),
    # The client
    "unanswered-commands-are-forgotten": Bug(
        "client.worker.sender:Sender.resend",
        "commands, settle = self._unanswered[0]",
        "commands, settle = self._unanswered.popleft(); self._unanswered.appendleft(([], lambda _: None))",
    ),
    "commands-have-no-id": Bug("client.worker.sender:Sender._queue", "for command in group:", "for command in ():"),
    "fragment-does-not-cut": Bug("client.worker.operations.fragment:_count_tokens", "sender.state.unflushed()", "{}"),
    "calls-begin-during-a-save": Bug("client.worker.writer:ShardWriter._may_run", "self._closed_gates()", "False"),
    "resumed-logprobs-are-out-of-order": Bug(
        "client.worker.token_buffer:TokenBuffer.of", "(payload.logprobs)", "(payload.logprobs[::-1])"
    ),
    "retire-is-dropped-after-a-restore": Bug(
        "client.run:BaseRun._send_retirements",
        "yield from self._link.link.send(",
        "yield from () if self.launch > 1 else self._link.link.send(",
    ),
    "prompts-are-not-mended": Bug(
        "client.worker.operations.complete:_without_base", "found.append(calls[name])", "pass"
    ),
    "rollback-reports-the-old-head": Bug(
        "client.restore.launch:_restore", "return run, restored", "return run, record.head"
    ),
    "fence-goes-unnoticed": Bug("client.worker.poller:Poller.poll", "if now.finished:", "if False:"),
    # Going forward
    "redo-log-protects-nothing": Bug("core.state:RunState.is_protected", " or self.in_redo_log(key)", "", seed=1),
    "commit-trims-later-retirements": Bug("core.effects:_commit", "checkpoint.prepared", "state.position", seed=17),
    "future-tokens-enter-a-checkpoint": Bug(
        "core.effects:_capture", "if state.forwarded_at and", "if False and", seed=39
    ),
    "restart-always-rolls-back": Bug("client.restore.target:why_not_forward", "not asked.forward", "True", seed=11),
    "fingerprint-is-ignored": Bug(
        "client.restore.fingerprint:Fingerprint.change_from", 'earlier["digest"] == now["digest"]', "True", seed=15
    ),
    "departure-goes-unnoticed": Bug("client.learner:Learner.retire", "if reason and (", "if False and (", seed=15),
    "redo-runs-backwards": Bug(
        "client.restore.redo:stored_batches", "sorted(placed, ", "sorted(placed, reverse=True, ", seed=17
    ),
    "stored-results-are-ignored": Bug(
        "client.worker.operations.once:stored_results", "_with_its_calls(rollout, result) or", "None or", seed=17
    ),
    # Restarts that differ
    "other-weights-go-unnoticed": Bug("client.learner:Learner._compare", "drift <= limit", "True", seed=51),
    "rounding-ends-the-redo": Bug("client.learner:Learner._compare", "drift <= limit", "not drift", seed=11),
    "new-result-goes-unnoticed": Bug(
        "client.learner:Learner._compare",
        'if stored.evidence.get("digest",',
        'if False and stored.evidence.get("digest",',
        seed=231,
    ),
    "redo-ends-one-version-late": Bug(
        "client.learner:Learner.end", "weight_version=version,", "weight_version=version + 1,", seed=15
    ),
    "unversioned-tokens-outlive-the-redo": Bug("client.learner:Learner.end", 'command["unversioned"] =', "_ =", seed=3),
    "old-results-are-given": Bug(
        "client.worker.operations.once:stored_results", "if row.recorded in outdated:", "if False:", seed=15
    ),
    "old-rewards-stay-complete": Bug("client.restore.outdated:reopen", "position in outdated", "False", seed=237),
    "long-calls-cannot-be-redone": Bug(
        "client.worker.operations.open_calls:open_calls",
        "yield from _was_under_way(writer.run, each, each.loaded, redo)",
        "False",
        seed=59,
    ),
    "any-weights-pass-for-the-saved": Bug(
        "client.restore.target:with_weights_checked", "asked.weights.are_loaded(newest)", "True", seed=3
    ),
    # Asynchronous trainers
    "rollouts-do-not-wait-for-weights": Bug("layer.gate:Gate.is_ahead", "not self._is_open and", "False and", seed=6),
    # Packs
    "failed-write-counts-as-stored": Bug(
        "stores.run_folder:RunFolder.write",
        'error.details["pack"] = name  # it may be there all the same\n                raise',
        "stored = True",
    ),
    "index-is-one-member-short": Bug(
        "stores.run_folder:RunFolder.members", "len(index.crcs)", "max(len(index.crcs) - 1, 1)"
    ),
    "merged-read-is-misplaced": Bug(
        "stores.pack_reader:_unpack", "stretch.start, len(data)", "stretch.entries.bounds[0], len(data)"
    ),
    "torn-packs-go-unrecognised": Bug("stores.run_folder:_classify", "_leftover_writer(name)", "None"),
    # The collector
    "pack-goes-with-its-first-member": Bug(
        "gc.packs:Packs.settle",
        "len(listed[pack]) >= count and listed[pack].issuperset(members := member_keys(pack, count))",
        "(members := sorted(listed[pack]))",
    ),
    "live-writer-is-taken-for-over": Bug("gc.packs:is_over", "writer.launch < ", "writer.launch <= ", seed=48),
    "failed-delete-counts-as-done": Bug("gc.deleter:Deleter._delete", " if name not in failed]", "]"),
    "interrupted-work-is-not-finished": Bug("gc.sweep:Sweep.run", "self._finish_condemned()", "pass"),
}


def _code_named(code, name):
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and (found := inner if inner.co_qualname == name else _code_named(inner, name)):
            return found
    return None


@contextmanager
def planted(bug):
    """Compiles the module's text with the change, and lends the real function that code."""
    module_name, name = bug.function.split(":")
    module = importlib.import_module(f"prefix_ledger.{module_name}")
    function = functools.reduce(getattr, name.split("."), module)
    function = getattr(function, "__func__", function)
    text = inspect.getsource(function)
    if text.count(bug.sound) != 1:
        raise LookupError(f"{bug.function} no longer has {bug.sound!r} exactly once: plant this bug anew")
    mutated = inspect.getsource(module).replace(text, text.replace(bug.sound, bug.broken))
    sound, function.__code__ = function.__code__, _code_named(compile(mutated, module.__file__, "exec"), name)
    try:
        yield
    finally:
        function.__code__ = sound
