"""Protocol commands with everything filled in that a test does not care about.

    c = Commands("run")
    accepted(journal, c.start(), c.admit("r"), c.begin("r"), c.cut("r", "k1"), c.seal("r", "t", prefix=4))
    refused(journal, "key_reused", c.cut("r", "k1"))

Any field can be given by name, over the defaults: launch 1, attempt 1, shard "s0", call "c" and weight version 0.
"""

import hashlib
import json
import re
from operator import add, attrgetter

from prefix_ledger.core.errors import Invalid
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres.write.flush import Cuts, Flush


def digest(value):
    return hashlib.sha256(str(value).encode()).hexdigest()


ADMISSION = digest("admission")


def entry(rollout, tokens=0, call="c", attempt=1):
    """A line of a fragment's index. As in `cut` and `seal`, the first n tokens have the digest `digest(n)`."""
    return {
        "rollout": rollout,
        "call": call,
        "attempt": attempt,
        "tokens": tokens,
        "digest": digest(tokens) if tokens else None,
    }


def signed(fragment):
    """The fragment with its digest, worked out from the protocol's wording and not by the product."""
    rows = [[each[name] for name in ("rollout", "call", "attempt", "tokens", "digest")] for each in fragment["calls"]]
    body = {name: fragment.get(name) for name in ("run", "launch", "checkpoint", "shard", "state")}
    body["calls"] = sorted(rows, key=lambda row: row[:2])
    return {**fragment, "digest": digest(json.dumps(body, sort_keys=True, separators=(",", ":"), ensure_ascii=False))}


class Commands:
    def __init__(self, run="run", launch=1):
        self.run, self.launch = run, launch

    def _to_run(self, op, given, **fields):
        return {"op": op, "run": self.run, **fields, **given}

    def _in_launch(self, op, given, **fields):
        return self._to_run(op, given, launch=self.launch, **fields)

    def _on_call(self, op, rollout, given, **fields):
        return self._in_launch(op, given, rollout=rollout, attempt=1, call="c", **fields)

    def start(self, shards=("s0",), **given):
        return self._to_run("start", given, shards=list(shards))

    def restore(self, **given):
        return self._to_run("restore", given)

    def finish(self, **given):
        return self._in_launch("finish", given)

    def join(self, shard="s0", **given):
        return self._in_launch("join", given, shard=shard)

    def reshard(self, shards, **given):
        return self._in_launch("reshard", given, shards=list(shards))

    def admit(self, rollout, shard="s0", **given):
        return self._in_launch("admit", given, rollout=rollout, shard=shard)

    def supersede(self, rollout, **given):
        return self._in_launch("supersede", given, rollout=rollout, attempt=1, carry=True)

    def complete(self, rollout, calls=("c",), **given):
        return self._in_launch("complete", given, rollout=rollout, attempt=1, calls=list(calls))

    def retire(self, rollout, **given):
        return self._in_launch("retire", given, rollout=rollout, outcome="trained")

    def withdraw(self, rollout, **given):
        return self._in_launch("withdraw", given, rollout=rollout, attempt=1)

    def end_redo(self, weight_version=0, **given):
        return self._in_launch("end_redo", given, weight_version=weight_version)

    def begin(self, rollout, **given):
        return self._on_call("begin", rollout, given, admission=ADMISSION, prompt_tokens=3, max_tokens=100)

    def consume(self, rollout, **given):
        return self._on_call("consume", rollout, given, admission=ADMISSION, prompt_tokens=3, weight_version=0)

    def cut(self, rollout, key, offset=0, tokens=4, **given):
        payload = {
            "key": key,
            "offset": offset,
            "tokens": tokens,
            "digest": digest(offset + tokens),
            "weight_version": 0,
        }
        return self._on_call("cut", rollout, given, **payload)

    def seal(self, rollout, key, prefix=0, tokens=10, **given):
        payload = {"key": key, "tokens": tokens, "digest": digest(tokens), "weight_version": 0, "finish_reason": "stop"}
        proof = {"prefix_tokens": prefix, "prefix_digest": digest(prefix) if prefix else None}
        return self._on_call("seal", rollout, given, **payload, **proof)

    def prepare(self, weight_version=0, **given):
        return self._in_launch("prepare", given, weight_version=weight_version)

    def fragment(self, checkpoint=1, shard="s0", calls=(), **given):
        body = self._in_launch("fragment", given, checkpoint=checkpoint, shard=shard, incarnation=1, calls=list(calls))
        return {**signed(body), **given}

    def commit(self, checkpoint=1, **given):
        return self._in_launch("commit", given, checkpoint=checkpoint)

    def save(self, checkpoint=1, calls=(), **given):
        """The three commands of a whole checkpoint, for a run whose one shard has joined once."""
        return [self.prepare(**given), self.fragment(checkpoint, calls=calls), self.commit(checkpoint)]

    def abort(self, checkpoint=1, **given):
        return self._in_launch("abort", given, checkpoint=checkpoint)

    def pin(self, checkpoint=1, pinned=True, **given):
        return self._to_run("pin", given, checkpoint=checkpoint, pinned=pinned)

    def release(self, checkpoint=1, **given):
        return self._to_run("release", given, checkpoint=checkpoint)

    def condemn(self, *keys, **given):
        return self._to_run("condemn", given, keys=list(keys))

    def deleted(self, *keys, **given):
        return self._to_run("deleted", given, keys=list(keys))

    def hold(self, name="h", held=True, **given):
        return self._to_run("hold", given, name=name, held=held)


def accepted(journal, *commands):
    """Sends one batch, all of which must be accepted, and gives the last answer."""
    answers = journal.apply(commands)
    failures = [(command, answer) for command, answer in zip(commands, answers, strict=True) if not answer["ok"]]
    assert not failures, failures[0]
    return answers[-1]


def refused(journal, code, command):
    """Gives the refusal's details."""
    [answer] = journal.apply([command])
    assert (answer["ok"], answer.get("code")) == (False, code), answer
    assert answer["message"]
    return answer["details"]


def single_commands(sent):
    """What a journal was sent, with each flush as its cuts."""
    return [command for each in sent for command in (each.commands() if isinstance(each, Flush) else [each])]


def as_flushes(commands):
    """Gathers the cuts that a shard would send as a `Flush`: those of different calls, whose keys and ids count up."""
    gathered = []
    for command in commands:
        own = _flush_of(command)
        if own and gathered and isinstance(last := gathered[-1], Flush) and _follows(own, last):
            last.cuts = Cuts._make(map(add, last.cuts, own.cuts))
        else:
            gathered.append(own or command)
    return gathered


def _flush_of(command):
    try:
        cut = validate(command)
    except Invalid:
        return None
    key = re.fullmatch(r"([\w./-]+)#(0|[1-9]\d{0,8})", cut.get("key", ""), re.ASCII)
    numbered = re.fullmatch(r"([^.]+)\.([0-9a-f]{8})", cut.get("id", ""))
    if cut["op"] != "cut" or not key or ("id" in cut and not numbered):
        return None
    ids = (numbered[1], int(numbered[2], 16)) if numbered else ()
    cuts = Cuts._make([cut.get(name)] for name in Cuts._fields)
    return Flush(cut["run"], cut["launch"], cut.get("incarnation"), key[1], int(key[2]), cuts, *ids)


def _follows(own, flush):
    sender, calls = attrgetter("run", "launch", "incarnation"), zip(flush.cuts.rollout, flush.cuts.call, strict=True)
    is_next = (own.key(0), own.id(0), sender(own)) == (flush.key(len(flush)), flush.id(len(flush)), sender(flush))
    return is_next and (own.cuts.rollout[0], own.cuts.call[0]) not in calls


class Flushing:
    """A journal that is given single commands, and sends the cuts among them as a shard would."""

    def __init__(self, journal):
        self._journal = journal

    def apply(self, commands):
        sent = as_flushes(commands)
        pairs = zip(sent, self._journal.apply(sent), strict=True)
        return [
            own for each, answer in pairs for own in (each.answers(answer) if isinstance(each, Flush) else [answer])
        ]
