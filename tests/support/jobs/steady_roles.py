"""The processes of a job that runs until it is told to stop. They leave all retrying to the client."""

import gc
import hashlib
import itertools
import json
import logging
import os
import threading
import time
import traceback

from prefix_ledger import Ledger, errors
from tests.support.jobs import parity_roles
from tests.support.jobs.puppets import Role

RUN = "job"
TURNS = 2
BUDGET = 32
PARKED_AT = 5  # tokens into the last turn, which has more
_TOKEN_SECONDS = 0.01


def _hash(*what):
    return int.from_bytes(hashlib.blake2b(repr(what).encode(), digest_size=2).digest())


def output_for(prompt):
    """The engine. Each token depends on all before it."""
    ids = []
    for _ in range(12 + _hash(prompt) % 20):
        ids.append(_hash(prompt, ids))
    return ids, [-token / 7 for token in ids]


def next_prompt(rollout, prompt=(), ids=()):
    return [*prompt, *ids, _hash(rollout, len(prompt))]


def unbroken(rollout):
    """What the trainer would get with no ledger and no fault."""
    calls, prompt = [], next_prompt(rollout)
    for _ in range(TURNS):
        calls.append([prompt, *output_for(prompt)])
        prompt = next_prompt(rollout, *calls[-1][:2])
    return calls


def _follow_the_clock(file):
    """Where the test has made the file, the time of day is off by the seconds in it."""
    if file.exists():
        true_time = time.time
        time.time = lambda: true_time() + int(file.read_text())
        time.time_ns = lambda: int(time.time() * 1e9)


class Collector(parity_roles.Collector):
    def __init__(self, url, folder):
        _follow_the_clock(folder / "collector.clock")
        super().__init__(url, RUN, folder / "jam", folder / "gc.log")


class _Member(Role):
    """What ends any of its threads goes into the file `failures`, and each token is a byte of the file `tokens`."""

    def __init__(self, ledger, folder):
        self.ledger, self.folder = ledger, folder
        _follow_the_clock(folder / f"{type(self).__name__.lower()}.clock")
        self.going = threading.Event()
        self.going.set()
        logging.basicConfig(filename=folder / "job.log", level=logging.INFO, format="%(process)d %(message)s")

    def pause(self):
        self.going.clear()

    def resume(self):
        self.going.set()

    def clock(self):
        return time.time()

    def _note(self, file, text):
        with (self.folder / file).open("a") as notes:
            notes.write(text)

    def _guarded(self, work, *args):
        try:
            work(*args)
        except errors.Fenced:
            pass
        except Exception as error:
            self._note("failures", json.dumps([type(error).__name__, traceback.format_exc()]) + "\n")

    def _in_thread(self, work, *args):
        self.thread = threading.Thread(target=self._guarded, args=(work, *args), daemon=True)
        self.thread.start()

    def _fork(self, work, *args):
        if (child := os.fork()) == 0:
            try:
                threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
                self._guarded(work, *args)
            finally:
                os._exit(0)
        return child

    def fork_a_visitor(self, key):
        """As a data loader would: it uses what it inherited, and tidies up. Gives its process id."""

        def visit():
            self.ledger.attach(RUN).live()
            assert self.ledger.apply([{"op": "condemn", "run": RUN, "keys": [key]}])[0]["ok"]
            self.ledger.close()
            gc.collect()

        return os.waitpid(self._fork(visit), 0)[0]


def _die_with(parent):
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


class Trainer(_Member):
    """Its weights are the list of all that it has learned from, saved at each checkpoint."""

    def __init__(self, url, folder, store, shards, per_shard):
        super().__init__(Ledger.connect(url), folder)
        self.store, self.shards, self.per_shard = store, shards, per_shard
        self.commits, self.admitting, self.is_parked, self.damaged = 0, True, False, set()

    def launch(self, **target):
        self.run = self.ledger.start_or_restore(RUN, self.shards, self.store, **target)
        self.admitted, self.learned = 0, []
        if self.run.restored:
            lines = (self.folder / self.run.restored.meta["file"]).read_text().splitlines()
            self.admitted = self.run.restored.meta["admitted"]
            self.learned = list(map(json.loads, lines[: self.run.restored.meta["learned"]]))
        self._weights = f"weights-{os.getpid()}"
        self._note(self._weights, "".join(json.dumps(each) + "\n" for each in self.learned))
        self._in_thread(self._train)
        return self.run.launch

    def fork_workers(self):
        def work(shard):
            worker = Worker(self.ledger, self.folder)
            worker.join(shard, self.run.launch)
            worker.thread.join()

        for shard in self.shards:
            self._fork(work, shard)

    def attribute(self, name):
        return getattr(self, name)

    def is_training(self):
        return self.thread.is_alive()

    def stop_admitting(self):
        self.admitting = False

    def give_everything_up(self):
        self.run.finish()
        for checkpoint in self.run.checkpoints():
            checkpoint.release()

    def _train(self):
        while self.admitting or self.run.live():
            if self.admitting:
                self._admit()
            while not self.going.is_set():
                self.is_parked = True
                self.going.wait()
            time.sleep(0.15)
            self._learn()
            meta = {"file": self._weights, "admitted": self.admitted, "learned": len(self.learned)}
            self.run.prepare(0, meta=meta).commit(timeout=600)
            self.commits += 1

    def _admit(self):
        for shard in self.shards:
            room = self.per_shard - len(self.run.live(shard))
            self.run.admit([f"r{self.admitted + n}" for n in range(room)], shard)
            self.admitted += room

    def _learn(self):
        names = self.run.completed()
        try:
            batch = self.run.read(names)
        except errors.PayloadError as error:
            self.damaged.add(error.details["rollout"])
            self.run.supersede(error.details["rollout"], carry=False)
            return
        new = [[each.name, [[c.prompt_ids, c.ids, c.logprobs] for c in each.calls]] for each in batch]
        self._note(self._weights, "".join(json.dumps(each) + "\n" for each in new))
        self.learned += new
        self.run.retire(batch)


class Worker(_Member):
    """A thread for each rollout. While paused, each stops in the middle of its last call."""

    def __init__(self, ledger, folder, pace=0.1):
        super().__init__(Ledger.connect(ledger, poll_seconds=pace) if isinstance(ledger, str) else ledger, folder)
        self.pace, self.parked, self.sealing = pace, set(), set()

    def join(self, shard, launch, on_mismatch="fail"):
        self.shard, self.on_mismatch = self.ledger.join(RUN, shard, launch=launch, flush_seconds=self.pace), on_mismatch
        numbers = itertools.count()
        self.shard.watch(lambda: b"state %d" % next(numbers))
        self._in_thread(self._take_rollouts)

    def waiting(self):
        """The rollouts that the pause has stopped, and those that are in `seal`."""
        return self.parked.copy(), self.sealing.copy()

    def _take_rollouts(self):
        while True:
            for rollout in self.shard.rollouts(only_new=True):
                threading.Thread(target=self._guarded, args=(self._play, rollout), daemon=True).start()
            time.sleep(self.pace)

    def _play(self, rollout):
        prompt = next_prompt(rollout.name)
        for turn in range(TURNS):
            call = rollout.call(f"turn-{turn}", prompt, max_tokens=BUDGET, on_mismatch=self.on_mismatch)
            if not call.done:
                self._generate(rollout.name, call, prompt, parks=turn == TURNS - 1)
            prompt = next_prompt(rollout.name, prompt, call.result.ids)
        rollout.complete()

    def _generate(self, name, call, prompt, parks):
        for token, logprob in list(zip(*output_for(prompt), strict=True))[call.tokens :]:
            if parks and call.tokens == PARKED_AT and not self.going.is_set():
                self.parked.add(name)
                self.going.wait()
                self.parked.remove(name)
            time.sleep(_TOKEN_SECONDS)
            call.append([token], [logprob])
            self._note("tokens", ".")
        self.sealing.add(name)
        call.seal("stop")
        self.sealing.remove(name)
