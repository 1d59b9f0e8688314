"""A journal on a test's database, and what SQL shows of its run."""

from contextlib import contextmanager
from itertools import count

from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.journal import Journal
from tests.support.commands import Commands, accepted, refused

_names = count()


@contextmanager
def journal_on(url, retry=None):
    with Database(url, retry) as database, Journal(database) as journal:
        yield journal


def shown(sql, columns, view, run="run"):
    """The sorted rows of a public view."""
    return sorted(sql.execute(f"SELECT {columns} FROM ledger.{view} WHERE run = %s", [run]).fetchall())


def assert_whole_log(sql, length, run="run"):
    """Positions 1 to `length`, none of them a refusal: what a repeated command without an id would leave."""
    summary = "count(*), max(position), count(*) FILTER (WHERE type = 'refused')"
    assert shown(sql, summary, "events", run) == [(length, length, 0)]


class Run(Commands):
    """A started run whose shard s0 has joined. Each command goes in a transaction of its own."""

    def __init__(self, journal, sql, shards=("s0",), **start):
        super().__init__(f"run{next(_names)}")
        self.journal, self.sql = journal, sql
        self.ok(self.start(shards, **start), *(self.join(shard) for shard in shards))

    def ok(self, *commands):
        return [accepted(self.journal, command) for command in commands][-1]

    def no(self, code, command):
        return refused(self.journal, code, command)

    def relaunch(self, **target):
        answer = self.ok(self.restore(**target))
        self.launch = answer["launch"]
        self.ok(*(self.join(shard) for shard in answer["shards"]))
        return answer

    def view(self, view, columns):
        return shown(self.sql, columns, view, self.run)

    def keys(self, column="state"):
        return dict(self.view("protection", f"key, {column}"))

    def calls(self):
        return self.view("calls", "rollout, call, state, tokens")

    def attempts(self):
        return dict(self.view("rollouts", "rollout, attempt"))

    def checkpoints(self):
        return [state for _, state in self.view("checkpoints", "checkpoint, state")]

    def generating(self, rollout="r", shard="s0"):
        """A rollout whose call has one chunk of 4 tokens, under the key `<rollout>0`."""
        self.ok(self.admit(rollout, shard), self.begin(rollout), self.cut(rollout, f"{rollout}0"))
