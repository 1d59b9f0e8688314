"""A job that speaks the bare protocol, for giving the collector something to collect."""

import itertools
from contextlib import contextmanager

from prefix_ledger.core.digests import fragment_digest
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import get_run, note_store_marked
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores.pack import Writer
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import RunFolder

DIGEST = "0" * 64
PAYLOAD = b"0123456789"


@contextmanager
def jobs(url, store):
    """Gives `start(name)`, which starts a run on one shard, with its folder under `store`."""
    with Database(url) as database, Journal(database) as journal:
        yield lambda name="r", store=store, **options: Job(database, journal, name, store, **options)


class Job:
    def __init__(self, database, journal, name, store, mark=True, keep=1, redo=None):
        self.database, self.journal, self.name = database, journal, name
        self.launch, self._numbers = 1, itertools.count()
        self.send("start", shards=["w"], store=store and store.as_uri(), keep=keep, redo=redo)
        self.join()
        if store:
            self.path, self.folder = store / name, RunFolder(open_store(store, name))
        if store and mark:
            record = get_run(database, name)
            self.folder.claim(record.uid, may_mark=True, must_hold_data=False)
            note_store_marked(database, record)

    def send_all(self, commands):
        answers = self.journal.apply([{"run": self.name, **command} for command in commands])
        assert [answer for answer in answers if not answer["ok"]] == []
        return answers

    def send(self, op, **fields):
        if op not in ("start", "restore", "condemn", "deleted", "hold"):
            fields["launch"] = self.launch
        return self.send_all([{"op": op, **fields}])[0]

    def join(self):
        self.writer = Writer(self.launch, "w", self.send("join", shard="w")["incarnation"])

    def restore(self, **fields):
        self.launch = self.send("restore", **fields)["launch"]
        self.join()

    def files(self, *keys):
        for key in keys:
            (self.path / key).parent.mkdir(parents=True, exist_ok=True)
            (self.path / key).write_bytes(PAYLOAD)
        return list(keys)

    def pack(self, members, kind="chunk", writer=None):
        return self.folder.write(kind, writer or self.writer, [PAYLOAD] * members)

    def running(self, keys):
        """A new rollout, whose call has these chunks."""
        rollout = f"rollout-{next(self._numbers)}"
        call = {"launch": self.launch, "rollout": rollout, "attempt": 1, "call": "c"}
        cut = {"op": "cut", **call, "tokens": 1, "digest": DIGEST, "weight_version": 0, "bytes": len(PAYLOAD)}
        self.send_all(
            [
                {"op": "admit", "launch": self.launch, "rollout": rollout, "shard": "w"},
                {"op": "begin", **call, "admission": DIGEST, "prompt_tokens": 1, "max_tokens": 10**9},
                *({**cut, "key": key, "offset": offset} for offset, key in enumerate(keys)),
            ]
        )
        return rollout

    def sealed(self, keys, terminal):
        rollout = self.running(keys)
        prefix = {"tokens": len(keys), "prefix_tokens": len(keys), "prefix_digest": DIGEST if keys else None}
        ending = {"key": terminal, "digest": DIGEST, "weight_version": 0, "finish_reason": "stop"}
        self.send("seal", rollout=rollout, attempt=1, call="c", **prefix, **ending)
        return rollout

    def retire(self, rollout):
        self.send("retire", rollout=rollout, outcome="trained")

    def garbage(self, keys):
        self.retire(self.running(keys))
        return keys

    def checkpoint(self, state_key=None):
        number = self.send("prepare", weight_version=0)["checkpoint"]
        running = self.database.rows(
            "SELECT rollout, call, attempt FROM ledger.calls JOIN ledger.rollouts USING (run, rollout)"
            " WHERE run = :run AND state = 'running'",
            {"run": self.name},
        )
        fragment = {
            "run": self.name,
            "launch": self.launch,
            "checkpoint": number,
            "shard": "w",
            "state": state_key and {"key": state_key, "digest": DIGEST},
            "calls": [{**row._asdict(), "tokens": 0, "digest": None} for row in running],
        }
        self.send("fragment", **fragment, incarnation=self.writer.incarnation, digest=fragment_digest(fragment))
        self.send("commit", checkpoint=number)
        return number

    def stored(self):
        """Every file but the marks."""
        files = {str(path.relative_to(self.path)) for path in self.path.rglob("*") if path.is_file()}
        return {name for name in files if name != ".run" and not name.startswith(".reached/")}

    def states(self):
        return dict(self.database.rows("SELECT key, state FROM ledger.protection WHERE run = :run", {"run": self.name}))

    def position(self):
        return get_run(self.database, self.name).position


def pack_file(key):
    return ".packs/" + key.partition("#")[0]
