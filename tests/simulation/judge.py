"""The checks. What is needed comes from the naive oracle, and never from the rules that are on trial."""

import functools
import hashlib
import logging
import sys
from collections import Counter

from prefix_ledger.client.sketch import MAX_DRIFT
from prefix_ledger.client.sync_async import OutOfTime
from prefix_ledger.core.errors import LedgerError, PayloadError
from prefix_ledger.core.once_format import result_name
from prefix_ledger.stores.pack import decode_index, member_keys, split_key
from prefix_ledger.stores.pack_reader import PACKS
from prefix_ledger.stores.payload import decode_payload
from prefix_ledger.stores.run_folder import HIGH_WATER
from tests.simulation.job import model
from tests.simulation.scheduler import fail
from tests.support.oracle import Oracle, end_of, keys_of, payloads

# The job always asks for the same thing, so only a client or collector that has lost track could earn one of these.
_NEVER_EARNED = {
    *("admission_mismatch", "already_sealed", "call_not_held", "call_taken", "fragment_digest_mismatch"),
    *("fragment_incomplete", "fragment_mismatch", "id_conflict", "key_reused", "not_condemned", "nothing_to_consume"),
    *("over_budget", "prefix_available", "prefix_mismatch", "rollout_exists", "token_count_mismatch"),
}
_PROBLEMS_OF_FAULTS = frozenset({"store_unreachable", "database_unreachable", "delete_failed"})


class Judge(logging.Handler):
    """It also listens to the product's log, where the background threads' errors end up."""

    def __init__(self, objects, loses_nothing):
        super().__init__()
        self._objects, self.oracle = objects, Oracle()
        self._unbroken = functools.cache(model.unbroken)
        self._loses_nothing, self._durable, self._tool_results = loses_nothing, Counter(), {}
        self.seen, self._reached = Counter(), {}
        self.saving_state = set()  # the launch, shard and incarnation of each that is between its state and fragment

    def handle(self, record):
        error = sys.exception()
        if isinstance(error, Exception) and not isinstance(error, LedgerError | OutOfTime):
            fail("unexpected error", f"{record.getMessage()}: {error!r}")

    def invalid(self, error):
        fail("needless refusal", str(error))

    def answered(self, command, answer, *, first_time):
        op, expected = command["op"], self.oracle.answer(command)
        if not _agrees(answer, expected):
            fail("wrong answer", f"{command} got {answer}, and the protocol says {expected}")
        if answer.get("code") in _NEVER_EARNED:
            fail("needless refusal", f"{command} got {answer}")
        if first_time:
            self.seen[answer.get("code") or " ".join([op, *([answer["state"]] if op == "consume" else [])])] += 1
        if first_time and answer["ok"]:
            self._accepted(op, command)

    def _accepted(self, op, command):
        if op == "restore" and command.get("forward"):
            self.seen["forward restore"] += 1
        elif op == "end_redo" and "give no weight_version" in command["reason"]:
            # A restart has made a failed save again in mid-redo, and a checkpoint tells later tokens by their version.
            self._loses_nothing = False
        elif op == "end_redo" and self._loses_nothing:
            fail("needless end of the redo", f"nothing has changed, and the job sent {command}")
        elif op == "retire" and "drift" in command.get("evidence", {}):
            self.seen["rounded step kept"] += 0 < command["evidence"]["drift"] < MAX_DRIFT
        elif op == "commit" and self.oracle.came_back.keys() & self.oracle.rollouts.keys():
            self.seen["commit in mid-redo"] += 1
        if op == "seal" and result_name(command["call"]):
            self._stored(command["key"])
        elif op in ("cut", "seal"):
            self._check_payload(command)
            self._durable[command["rollout"], command["call"]] = command.get("offset", 0) + command["tokens"]
        elif op in ("begin", "consume", "complete"):
            writer = command["launch"], self.oracle.rollouts[command["rollout"]].shard, command["incarnation"]
            if writer in self.saving_state:
                fail("state out of step", f"{command} came between the shard's state and its fragment")
        elif op == "fragment":
            self.saving_state.discard((command["launch"], command["shard"], command["incarnation"]))
            state = command.get("state")
            if state and hashlib.sha256(self._stored(state["key"])).hexdigest() != state["digest"]:
                fail("wrong result", f"{state['key']} is not the state that was saved")
        elif op == "finish":
            self._loses_nothing = False  # a trainer that was taken for dead may start the finished run again
        elif op == "restore":
            for key in sorted(self.oracle.protected()):
                self._stored(key)
        elif op == "deleted" and (kept := [key for key in command["keys"] if _object_of(key) in self._objects]):
            fail("wrong delete", f"{kept} are recorded as deleted, and still stored")

    def committed(self, number, held):
        """No answer says what a checkpoint holds, so only a rollback to this very one would otherwise show it."""
        if differing := held ^ keys_of(self.oracle.checkpoints[number].rollouts):
            fail("wrong checkpoint", f"checkpoint {number} and the protocol's differ in {sorted(differing)}")

    def _stored(self, key):
        pack, number = split_key(key)
        if (data := self._objects.get(PACKS + pack)) is None:
            fail("needed payload missing", f"the store lacks {key}")
        try:
            start, end = decode_index(data).bounds[number : number + 2]
        except (PayloadError, ValueError):
            fail("needed payload missing", f"the pack of {key} does not have it")
        return data[start:end]

    def _check_payload(self, command):
        ids, offset = self._unbroken(command["rollout"])[command["call"]][2], command.get("offset", 0)
        try:
            stored = decode_payload(self._stored(command["key"])).ids.tolist()
        except PayloadError as error:
            fail("needed payload missing", f"{command['key']} cannot be read: {error}")
        if stored != (ids[offset : offset + command["tokens"]] if command["op"] == "cut" else ids):
            fail("wrong result", f"{command['key']} has other ids than the unbroken call")

    def deleting(self, name):
        """With the check of each payload as it is recorded, this shows that none is missing at any step."""
        if name not in self._objects or name.endswith(".partial") or name.startswith(HIGH_WATER):
            return
        keys = [name]
        if name.startswith(PACKS):
            keys = member_keys(name.removeprefix(PACKS), len(decode_index(self._objects[name]).crcs))
        # The oracle condemns no key that is needed, and no condemned key can be needed again.
        if uncondemned := [key for key in keys if key not in self.oracle.fates]:
            check = "wrong delete" if self.oracle.protected().isdisjoint(keys) else "needed payload missing"
            fail(check, f"{name} is deleted, and {uncondemned} are not condemned")
        self.seen["delete"] += 1

    def is_current(self, launch, rollout=None):
        oracle = self.oracle
        if oracle.finished or launch != oracle.launch:
            return False
        return rollout is None or getattr(oracle.rollouts.get(rollout.name), "attempt", None) == rollout.attempt

    def unreadable(self, error, launch, rollout=None):
        """Only a reader that has been overtaken may find a payload gone."""
        if self.is_current(launch, rollout):
            fail("needed payload missing", str(error))

    def promised(self, rollouts, tokens):
        """The client has said that these `tokens`, by rollout, attempt and call, are durable."""
        for (name, attempt, call), count in tokens.items():
            if count and (rollout := rollouts.get(name)) and rollout.attempt == attempt and not rollout.complete:
                durable = end_of(rollout.calls[call])[0] if call in rollout.calls else 0
                if durable < count:
                    fail("tokens lost", f"{call} of {name} had {count} tokens, and only {durable} are kept")

    def generating(self, launch, rollout, call, version):
        """A call hides the tokens of weights that are yet to be rebuilt. `appended` checks that it takes no others."""
        if self._loses_nothing and self.is_current(launch, rollout):
            stored = self.oracle.rollouts[rollout.name].calls.get(call.name)
            if not stored or all(each.version <= version for each in payloads(stored)):
                self._require_every_token(rollout, call, call.tokens)

    def appended(self, launch, rollout, call, offset):
        if self._loses_nothing and self.is_current(launch, rollout):
            self._require_every_token(rollout, call, offset)

    def _require_every_token(self, rollout, call, tokens):
        if tokens < (durable := self._durable[rollout.name, call.name]):
            fail("generated twice", f"{call} goes on from token {tokens}, and {durable} of its tokens were durable")

    def tool_answered(self, rollout, name, result):
        if self._loses_nothing and self._tool_results.setdefault((rollout, name), result) != result:
            fail("generated twice", f"the tool after {name} of {rollout} ran again after its result was stored")

    def gives_up(self, rollout):
        self._durable = Counter({key: tokens for key, tokens in self._durable.items() if key[0] != rollout})

    def weights_refused(self, error, are_whole):
        if are_whole:
            fail("whole weights refused", str(error))
        self.seen["wrong weights refused"] += 1

    def opened_with_wrong_weights(self, checkpoint):
        fail("wrong result", f"the job opened at {checkpoint} with other weights than were saved there")

    def save_refused(self, error):
        """A save whose block raised is made again from the redo log, so only giving that log up can lose it."""
        if self._loses_nothing:
            fail("whole weights refused", str(error))

    def same_weights(self, weights, groups, head_start=0):
        if weights._replace(rounding=0) != model.unbroken_weights(groups, head_start):
            fail("wrong result", "the last weights are not those of the unbroken job")
        self.seen["unbroken weights"] += 1

    def stepped(self, weights):
        """Once a step is recorded, a job that nothing has changed must come to the same weights in every launch."""
        if self._loses_nothing:
            self.seen["timed step redone"] += weights.version in self._reached
            if self._reached.setdefault(weights.version, weights.fingerprints) != weights.fingerprints:
                fail("wrong result", f"version {weights.version} is not the one that an earlier launch had")

    def joined(self, shard, states):
        for name, state in states.items():
            if state["shard"] != name:
                fail("wrong result", f"{shard.name} got the state of {state['shard']} as that of {name}")

    def learning(self, trajectory, weights, recipe):
        name = trajectory.name
        self.learning_calls(name, trajectory.calls, weights, are_versioned=True)
        self.rewarded(name, trajectory.results.get("verdict"), recipe)
        total, rule = trajectory.meta["reward"]
        self.rewarded(name, rule, recipe)
        if total != sum(trajectory.calls[-1].ids):
            fail("wrong result", f"{name} has another reward than the unbroken rollout")

    def rewarded(self, name, rule, recipe):
        if rule not in (None, recipe.reward):
            fail("old reward", f"{name} has the reward of rule {rule}, and the job now follows rule {recipe.reward}")

    def learning_calls(self, name, calls, weights, are_versioned):
        """A token must be from weights that these descend from: the very version that it names, if it names one."""
        if name in weights.trained:
            fail("not trained once", f"{name} is handed to weights that have learned from it")
        expected = [call for call in self._unbroken(name).values() if not call[0].aside]
        if [call.name for call in calls] != [turn.name for turn, *_ in expected]:
            fail("wrong result", f"{name} has the calls {calls}")
        for call, (_, prompt, ids, states) in zip(calls, expected, strict=True):
            if (call.prompt_ids, call.ids, call.finish_reason) != (prompt, ids, model.finish_reason(ids)):
                fail("wrong result", f"{call.name} of {name} differs from the unbroken call")
            for at, (state, logprob, version) in enumerate(zip(states, call.logprobs, call.versions, strict=True)):
                makers = weights.fingerprints[version : version + 1] if are_versioned else weights.fingerprints
                if all(logprob != model.logprob(state, maker) for maker in makers):
                    fail("foreign weights", f"token {at} in {call.name} of {name}, with {call.spans}, is trained on")
            self.seen["call across weights"] += len(call.spans) > 1
        self.seen["trained"] += 1

    def finishing(self, weights, names):
        if sorted(weights.trained) != sorted(names):
            fail("not trained once", f"the last weights have learned from {sorted(weights.trained)}")

    def collected(self, report):
        if problems := {cause: each for cause, each in report.problems.items() if cause not in _PROBLEMS_OF_FAULTS}:
            fail("unexpected error", f"the collector reports {problems}")


def _object_of(key):
    return PACKS + key.partition("#")[0] if "#" in key else key


def _agrees(answer, expected):
    if isinstance(expected, set):
        return answer.get("code") in expected
    unordered = {name: sorted(answer[name]) for name in ("condemned", "kept") if name in answer}
    return answer["ok"] and all((answer | unordered).get(name) == value for name, value in expected.items())
