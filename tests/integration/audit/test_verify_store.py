"""`verify --store` against a real folder of packs and plain keys."""

import hashlib
import shutil
from array import array

import pytest

from prefix_ledger import Ledger
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.core.errors import UsageError, WrongStore
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import get_run, note_store_marked
from prefix_ledger.stores.pack import Writer
from prefix_ledger.stores.payload import Payload, PromptPart, TokenDigest, encode_payload
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import RunFolder
from tests.support.commands import Commands, accepted, digest, entry
from tests.support.journals import journal_on
from tests.support.operations import operate

PROMPT = [7, 8, 9]


def digest_of(prompt, ids):
    running = TokenDigest(array("I", prompt))
    running.update(array("I", ids))
    return running.hexdigest()


class Job:
    def __init__(self, url, journal, store):
        self.url, self.journal, self.path, self.c = url, journal, store / "run", Commands()
        accepted(journal, self.c.start(store=store.as_uri()), self.c.join(), self.c.admit("r"), self.c.begin("r"))
        self.folder = RunFolder(open_store(store, "run"))

    def mark(self):
        with Database(self.url) as database:
            record = get_run(database, "run")
            self.folder.claim(record.uid, may_mark=True, must_hold_data=False)
            note_store_marked(database, record)

    def write(self, ids, offset=0, prompt=None):
        payload = Payload(offset, array("I", ids), array("d", [0.0] * len(ids)), [], {}, prompt)
        return self.folder.write("chunk", Writer(1, "s0", 1), [encode_payload(payload)])[0]

    def file_of(self, key):
        return self.path / ".packs" / key.partition("#")[0]

    def two_turns(self, stored_chunk=(1, 2), stored_second=(6,)):
        """Checkpoint 1 holds a chunk and a state. Checkpoint 2 holds two rows, the second built on the first."""
        self.mark()
        c, first, second = self.c, digest_of(PROMPT, [1, 2]), digest_of(PROMPT, [1, 2, 3])
        self.chunk = self.write(stored_chunk)
        [self.state] = self.folder.write("state", Writer(1, "s0", 1), [b"tools"])
        self.row = self.write([1, 2, 3], prompt=PromptPart(None, None, 0, array("I", PROMPT)))
        self.next_row = self.write(stored_second, prompt=PromptPart("c", second, 6, array("I", [5])))
        state = {"key": self.state, "digest": hashlib.sha256(b"tools").hexdigest()}
        accepted(
            self.journal,
            c.cut("r", self.chunk, tokens=2, digest=first),
            *(c.prepare(), c.fragment(calls=[entry("r")], state=state), c.commit()),
            c.seal("r", self.row, 2, 3, digest=second, prefix_digest=first),
            c.begin("r", call="d", admission=digest("second turn")),
            c.seal("r", self.next_row, 0, 1, call="d", digest=digest_of([*PROMPT, 1, 2, 3, 5], [6])),
            *c.save(2),
        )

    def check(self):
        verdict = verify("run", self.url, store=True)
        assert {fault.check for fault in verdict.faults} <= {"store"}
        return verdict.store


@pytest.fixture
def job(url, tmp_path):
    with journal_on(url) as journal:
        yield Job(url, journal, tmp_path)


def test_chunks_rows_and_states_match_their_digests(job, url):
    job.two_turns()
    found = job.check()
    assert (found.protected, found.match_digest, found.bad, found.restorable) == (4, 4, 0, [1, 2])
    job.file_of(job.state).unlink()
    result = operate(url, "verify", "run", "--store")
    assert result.returncode == 1
    assert job.state in result.stdout
    assert "Checkpoints that can be restored: 2\nCheckpoints that cannot: 1\n" in result.stdout


def test_damage_costs_only_the_checkpoints_that_need_the_payload(job):
    job.two_turns()
    for key, lost in [(job.chunk, [1]), (job.state, [1]), (job.row, [2]), (job.next_row, [2])]:
        sound = job.file_of(key).read_bytes()
        job.file_of(key).write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        found = job.check()
        assert (found.bad, found.not_restorable) == (1, lost)
        job.file_of(key).write_bytes(sound)


def test_other_tokens_under_a_good_checksum_are_found(job):
    job.two_turns(stored_chunk=(1, 99), stored_second=(99,))
    found = job.check()
    assert (found.bad, found.restorable) == (2, [])


def test_a_restarted_base_is_no_fault_while_the_rollout_is_under_way(job):
    job.two_turns()
    accepted(job.journal, job.c.restore())
    again = Commands(launch=2)
    accepted(job.journal, again.join(), again.begin("r", attempt=2, restart="stale"))
    accepted(job.journal, *again.save(3, calls=[entry("r", attempt=2)]), again.release(2))
    found = job.check()
    assert (found.protected, found.intact, found.bad) == (1, 1, 0)


def test_a_key_that_is_collected_meanwhile_is_not_reported(job, monkeypatch):
    job.two_turns()
    read = RunFolder.read

    def collect_then_read(folder, keys):
        accepted(job.journal, job.c.release(1), job.c.condemn(job.chunk))
        job.file_of(job.chunk).unlink()
        return read(folder, keys)

    monkeypatch.setattr(RunFolder, "read", collect_then_read)
    found = job.check()
    assert (found.bad, found.restorable, found.not_restorable) == (0, [2], [])


def test_another_writers_bytes_are_checked_for_size_and_the_folder_stays_unmarked(job):
    job.path.mkdir()
    (job.path / "k").write_bytes(b"anything")
    accepted(job.journal, job.c.cut("r", "k", bytes=8))
    assert (job.check().intact, [path.name for path in job.path.iterdir()]) == (1, ["k"])
    (job.path / "k").write_bytes(b"any")
    assert job.check().bad == 1
    shutil.rmtree(job.path)
    assert (job.check().bad, job.path.exists()) == (1, False)


def test_a_store_that_is_not_mounted_is_not_taken_for_loss(job, url):
    job.two_turns()
    shutil.rmtree(job.path)
    with pytest.raises(WrongStore, match="mounted"):
        job.check()
    accepted(job.journal, Commands("bare").start())
    with pytest.raises(UsageError, match="without a store"):
        verify("bare", url, store=True)


def test_what_the_client_writes_is_sound(url, tmp_path):
    with Ledger.connect(url) as ledger:
        run = ledger.start_or_restore("run", ["w0"], tmp_path)
        run.admit(["r"], "w0")
        shard = ledger.join("run", "w0", launch=run.launch, flush_seconds=3600)
        [rollout] = shard.rollouts()
        context = list(PROMPT)
        for turn in range(3):
            call = rollout.call(f"turn-{turn}", context, max_tokens=9)
            call.append([turn, 40], [-1.0, -2.0])
            checkpoint = run.prepare(0)
            shard.contribute(checkpoint, state=b"tools")
            checkpoint.commit()
            if turn < 2:
                context = [*context, *call.seal("stop").ids, 50]
    verdict = verify("run", url, store=True)
    # Two rows, two states and two chunks. The last call has no terminal row, and so no prompt to prove its chunk by.
    assert (verdict.ok, verdict.store.match_digest, verdict.store.intact) == (True, 5, 1)
