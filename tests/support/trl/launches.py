"""Launches of the tiny job in real processes, which kill themselves at a chosen point.

They fork from a server that has imported TRL, which takes longer than a whole launch.
"""

import hashlib
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psycopg
import torch
import trl
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from transformers import LlamaForCausalLM, Trainer, trainer_utils
from transformers.trainer_callback import CallbackHandler
from trl import GRPOTrainer
from trl.generation import vllm_client, vllm_generation
from trl.trainer import grpo_trainer, utils

from prefix_ledger import Call, Retry
from prefix_ledger.client.checkpoint import BaseCheckpoint
from prefix_ledger.integrations.trl import durable
from prefix_ledger.integrations.trl.ranks import Ranks
from prefix_ledger.integrations.trl.sampler import LiveModel
from prefix_ledger.layer import job as leader
from prefix_ledger.layer import worker
from tests.support.outages import database_away, store_away
from tests.support.processes import free_port
from tests.support.trl import tiny

PATIENCE = 180
# On a CPU, accelerate cannot gather a whole state dict.
FSDP = {"processes": 2, "fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "peft", __name__])


class Kill(NamedTuple):
    """At the `count`th time that process `rank` gets to `point`, once `step` steps are done."""

    point: str
    step: int
    count: int = 1
    how: int = signal.SIGKILL
    rank: int = 0


class Outage(NamedTuple):
    """From where a `Kill` would fall until step `until` begins. `what` is "database", "store" or "connection"."""

    what: str
    at: Kill
    until: int | None = None


# Each point is just before a function.
POINTS = {
    "forward": (LlamaForCausalLM, "prepare_inputs_for_generation"),
    "learn": (Trainer, "compute_loss_context_manager"),
    "step": (CallbackHandler, "on_step_begin"),
    "logged": (CallbackHandler, "on_log"),
    "mid-save": (Trainer, "_save_optimizer_and_scheduler"),
    "commit": (BaseCheckpoint, "_commit"),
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


def _at(place, trainer, action):
    times = Counter()

    def reach(*_):
        times[trainer.state.global_step] += 1
        if trainer.state.global_step == place.step and times[place.step] == place.count:
            action()

    if place.rank == trainer.args.process_index:
        _before(*POINTS[place.point], reach)


def _arm(trainer, kill, notes):
    """The shard is flushed before SIGKILL, so that every token that was appended must be found again."""
    workers, opening = [], Ranks.open_with_a_shard_each
    Ranks.open_with_a_shard_each = lambda *args: workers.append(opening(*args)) or workers[-1]

    def die():
        if kill.how == signal.SIGKILL and workers:
            workers[-1].flush()
        if hasattr(trainer, "before_the_kill"):
            trainer.before_the_kill()
        os.killpg(0, kill.how)

    def appended(call, ids, *_):
        with (notes / "token").open("a") as file:
            file.write("." * len(ids))

    _before(Call, "append", appended)
    _before(LlamaForCausalLM, "prepare_inputs_for_generation", lambda *_: tiny.note("forward"))
    if kill:
        _at(kill, trainer, die)


@contextmanager
def _connection_away(job, link):
    link.rename(gone := link.with_suffix(".gone"))
    with psycopg.connect(job.url, autocommit=True) as sql:
        sql.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s", [link.name])
    yield
    gone.rename(link)


def be_impatient():
    leader.retry_for = worker.retry_for = lambda _: Retry(timeout=4)


def _arm_outage(job, trainer, outage, held):
    """Each process reaches the database through a link of its own, so that one alone can lose it."""
    be_impatient()
    os.environ["TINY_OUTAGE"] = "1"
    address = conninfo_to_dict(job.url)
    link = Path(held.enter_context(tempfile.TemporaryDirectory()), f"rank-{trainer.args.process_index}")
    link.symlink_to(address["host"])
    os.environ["PREFIX_LEDGER_URL"] = f"{job.url.replace(address['host'], str(link))}&application_name={link.name}"
    server = SimpleNamespace(url=lambda name: make_conninfo(job.url, dbname=name))
    away = {
        "database": lambda: database_away(server, address["dbname"]),
        "store": lambda: store_away(job.folder / "store"),
        "connection": lambda: _connection_away(job, link),
    }[outage.what]
    lasting = held.enter_context(ExitStack())
    _at(outage.at, trainer, lambda: lasting.enter_context(away()))
    if outage.until is not None:
        # The job looks every two seconds whether the ledger is back, and these steps take far less.
        _at(Kill("step", outage.until, rank=outage.at.rank), trainer, lambda: (lasting.close(), time.sleep(6)))


def _send_no_weights(mode, but_adapters):
    """That needs a GPU. With a server, TRL needs vLLM's package for nothing else."""
    if mode == "server":
        vllm_client.is_vllm_available = vllm_generation.is_vllm_available = lambda **_: True
        grpo_trainer.is_vllm_available = lambda **_: True
    vllm_client.VLLMClient.init_communicator = vllm_client.VLLMClient._check_weight_transfer = lambda *_, **__: None
    if not but_adapters:
        vllm_generation.VLLMGeneration.sync_weights = _gather_weights


def _whole(parameter):
    return (parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter).detach()


def _gather_weights(generation):
    """Under FSDP this is the collective that a real sync begins with."""
    tiny.note("sync")
    for parameter in generation.model.parameters():
        _whole(parameter)


def _allow_fsdp_on_a_cpu():
    """torch's FSDP2 runs on gloo, but accelerate turns it on only for accelerators."""
    stock = AcceleratorState.__init__

    def as_on_gpus(state, *args, fsdp_plugin=None, **options):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = as_on_gpus


def on_a_machine_each():
    """As DeepSpeed's launcher and Open MPI, it does not say how many processes are local."""
    socket.gethostname = lambda: f"node-{os.environ['RANK']}"


def _log_probabilities(hidden, weight, _bias, labels, temperature, *_):
    """TRL 1.15 has them only as a Triton kernel."""
    every = (hidden @ weight.T / temperature).log_softmax(-1)
    return every.gather(1, labels[:, None])[:, 0], -(every.exp() * every).sum(-1), None, None, None


def as_a_later_trl():
    trl.__version__ = "1.99.0"


def weights_of(model):
    return hashlib.sha256(b"".join(_whole(each).numpy().tobytes() for each in model.parameters())).hexdigest()


def _main(job, notes, rank, port, kill, resume, environment, options):
    os.setpgid(0, 0)  # so that a kill takes the processes that it starts too
    os.environ.update(TINY_NOTES=str(notes), **environment)
    if job.processes > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job.processes, "LOCAL_WORLD_SIZE": job.processes}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in place.items()})
    sys.stdout = sys.stderr = (notes / f"log-{rank}").open("w", buffering=1)
    logging.getLogger("prefix_ledger").addHandler(logging.StreamHandler())
    torch.set_num_threads(1)
    utils._ChunkedLogProbFunction = utils._ChunkedLogProbFunction or SimpleNamespace(apply=_log_probabilities)
    if options.get("use_vllm"):
        _send_no_weights(options["vllm_mode"], but_adapters=options.pop("sends_adapters", False))
    if options.get("fsdp"):
        _allow_fsdp_on_a_cpu()
    wrapping, outage = options.pop("durable", {}), options.pop("outage", None)
    options.pop("prepare", lambda: None)()
    make = options.pop("make", tiny.trainer)
    trainer = make(options.pop("model", job.model), job.folder / options.pop("out", "out"), **options)
    _arm(trainer, kill, notes)
    with ExitStack() as held:
        if outage:
            _arm_outage(job, trainer, outage, held)
        if wrapping is not None:
            durable(trainer, **{"url": None if outage else job.url, "store": job.folder / "store", **wrapping})
        trainer.train(resume_from_checkpoint=resume)
    ending = {"weights": weights_of(trainer.model), "history": trainer.state.log_history}
    (notes / f"ending-{rank}").write_text(json.dumps(ending))


@dataclass
class Outcome:
    counts: Counter
    log: str
    notes: Path
    weights: str | None = None
    history: list | None = None

    def metric(self, name):
        return {entry["step"]: entry[name] for entry in self.history if name in entry}


class Job:
    def __init__(self, model, folder, url, processes=1, **options):
        self.model, self.folder, self.url, self.processes, self.options = model, Path(folder), url, processes, options
        self.launches = 0

    def launch(self, kill=None, *, resume=True, environment=(), fails=False, **changes):
        """It fails unless the launch ends as asked: by that signal, with an exception or the code `fails`, or well."""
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
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
        log = "".join(file.read_text() for file in sorted(notes.glob("log-*")))
        assert ends == {-kill.how if kill else int(fails)}, log
        counts = Counter({file.name: file.stat().st_size for file in notes.iterdir() if "-" not in file.name})
        return Outcome(counts, log, notes, **({} if kill or fails else json.loads((notes / "ending-0").read_text())))

    def query(self, select):
        """Rows of this job's newest run. `select` has one placeholder, for its name."""
        with psycopg.connect(self.url) as sql:
            newest = "SELECT name FROM ledger_state.runs WHERE store LIKE %s ORDER BY id DESC LIMIT 1"
            [(run,)] = sql.execute(newest, [f"%{self.folder}/%"])
            return sql.execute(select, [run]).fetchall()
