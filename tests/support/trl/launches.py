"""Launches of the tiny job in real processes, which kill themselves at a chosen point.

They fork from a server that has imported TRL, which takes longer than a whole launch.
"""

import hashlib
import json
import logging
import multiprocessing
import os
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psycopg
import torch
from transformers import LlamaForCausalLM, Trainer, trainer_utils
from transformers.trainer_callback import CallbackHandler
from trl import GRPOTrainer
from trl.generation import vllm_client, vllm_generation

from prefix_ledger import Call, Checkpoint, Ledger
from prefix_ledger.integrations.trl import durable
from prefix_ledger.integrations.trl.sampler import LiveModel
from tests.support.processes import free_port
from tests.support.trl import tiny

PATIENCE = 300
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "peft", __name__])


class Kill(NamedTuple):
    """At the `count`th time that process `rank` gets to `point`, once `step` steps are done."""

    point: str
    step: int
    count: int = 1
    how: int = signal.SIGKILL
    rank: int = 0


# Each point is just before a function.
POINTS = {
    "forward": (LlamaForCausalLM, "prepare_inputs_for_generation"),
    "learn": (Trainer, "compute_loss_context_manager"),
    "step": (CallbackHandler, "on_step_begin"),
    "mid-save": (GRPOTrainer, "_save_optimizer_and_scheduler"),
    "commit": (Checkpoint, "commit"),
    "rotate": (trainer_utils, "rotate_checkpoints"),
    "append": (Call, "append"),
    "turn": (LiveModel, "generate"),
    "score": (GRPOTrainer, "_calculate_rewards"),
    "tool-answer": (GRPOTrainer, "_get_tool_suffix_ids"),
}


def _before(owner, name, action):
    function = getattr(owner, name)

    def wrapped(*args, **options):
        action(*args)
        return function(*args, **options)

    wrapped.__wrapped__ = function
    setattr(owner, name, wrapped)


def _arm(trainer, kill, rank, notes):
    """The shard is flushed before SIGKILL, so that every token that was appended must be found again."""
    shards, times, join = [], Counter(), Ledger.join
    Ledger.join = lambda *args, **options: shards.append(join(*args, **options)) or shards[-1]

    def reach(*_):
        times[trainer.state.global_step] += 1
        if trainer.state.global_step == kill.step and times[kill.step] == kill.count:
            if kill.how == signal.SIGKILL and shards:
                shards[-1].flush()
            os.kill(os.getpid(), kill.how)

    def appended(call, ids, *_):
        with (notes / "token").open("a") as file:
            file.write("." * len(ids))

    _before(Call, "append", appended)
    _before(LlamaForCausalLM, "prepare_inputs_for_generation", lambda *_: tiny.note("forward"))
    if kill and kill.rank == rank:
        _before(*POINTS[kill.point], reach)


def _send_no_weights(mode):
    """That needs a GPU. With a server, TRL needs vLLM's package for nothing else."""
    if mode == "server":
        vllm_client.is_vllm_available = vllm_generation.is_vllm_available = lambda **_: True
    vllm_client.VLLMClient.init_communicator = vllm_client.VLLMClient._check_weight_transfer = lambda *_, **__: None
    vllm_generation.VLLMGeneration.sync_weights = lambda _: tiny.note("sync")


def _main(job, notes, rank, port, kill, resume, environment, options):
    os.environ.update(TINY_NOTES=str(notes), **environment)
    if job.processes > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job.processes, "LOCAL_WORLD_SIZE": job.processes}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in place.items()})
    sys.stdout = sys.stderr = (notes / f"log-{rank}").open("w", buffering=1)
    logging.getLogger("prefix_ledger").addHandler(logging.StreamHandler())
    torch.set_num_threads(1)
    if options.get("use_vllm"):
        _send_no_weights(options["vllm_mode"])
    wrapping = options.pop("durable", {})
    trainer = tiny.trainer(options.pop("model", job.model), job.folder / "out", **options)
    _arm(trainer, kill, rank, notes)
    durable(trainer, url=job.url, store=job.folder / "store", **wrapping).train(resume_from_checkpoint=resume)
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in trainer.model.parameters())
    ending = {"weights": hashlib.sha256(weights).hexdigest(), "history": trainer.state.log_history}
    (notes / f"ending-{rank}").write_text(json.dumps(ending))


@dataclass
class Outcome:
    counts: Counter
    log: str
    weights: str | None = None
    history: list | None = None

    def metric(self, name):
        return {entry["step"]: entry[name] for entry in self.history if name in entry}


class Job:
    def __init__(self, model, folder, url, processes=1, **options):
        self.model, self.folder, self.url, self.processes, self.options = model, Path(folder), url, processes, options
        self.launches = 0

    def launch(self, kill=None, *, resume=True, environment=(), **changes):
        """It fails unless the launch ends as asked: by that signal, or well."""
        self.launches += 1
        notes = self.folder / f"launch-{self.launches}"
        notes.mkdir(parents=True)
        rest = (free_port(), kill, resume, dict(environment), {**self.options, **changes})
        ranks = [FORKS.Process(target=_main, args=(self, notes, rank, *rest)) for rank in range(self.processes)]
        try:
            for process in ranks:
                process.start()
            awaited = [ranks[kill.rank]] if kill else ranks
            for process in awaited:
                process.join(PATIENCE)
            ends = {process.exitcode for process in awaited}
            for process in ranks:  # as torchrun ends the others
                process.terminate()
                process.join(PATIENCE)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        log = "".join(file.read_text() for file in sorted(notes.glob("log-*")))
        assert ends == {-kill.how if kill else 0}, log
        counts = Counter({file.name: file.stat().st_size for file in notes.iterdir() if "-" not in file.name})
        return Outcome(counts, log, **({} if kill else json.loads((notes / "ending-0").read_text())))

    def query(self, select):
        """Rows of this job's run. `select` has one placeholder, for its name."""
        with psycopg.connect(self.url) as sql:
            [(run,)] = sql.execute("SELECT run FROM ledger.runs WHERE store LIKE %s", [f"%{self.folder}/%"])
            return sql.execute(select, [run]).fetchall()
