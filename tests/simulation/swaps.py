"""Puts the simulator's parts where the product's modules expect the real ones, from outside."""

import concurrent.futures
import functools
import importlib
import logging
import pkgutil
import queue
import secrets
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent

from prefix_ledger import client, gc, layer
from prefix_ledger.client import checkpoint, link, protection
from prefix_ledger.client.worker import signals
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries import collector, keep_for, min_ages, runs
from prefix_ledger.postgres.queries.client import JobQueries
from prefix_ledger.postgres.queries.redo import RedoQueries
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.runtime import batching, retry, threads
from prefix_ledger.stores import run_folder
from prefix_ledger.stores.registry import open_store
from tests.simulation.parts import primitives, queries, redo_queries
from tests.simulation.parts.store import SimulatedStore
from tests.simulation.parts.transport import SimulatedDatabase, SimulatedJournal


@functools.cache
def _modules():
    names = [each.name for at in (client, gc, layer) for each in pkgutil.walk_packages(at.__path__, f"{at.__name__}.")]
    return [batching, retry, threads, run_folder, *map(importlib.import_module, names)]


def _stand_ins(world):
    """A module's stand-in has only what is simulated, so a new use of the real thing fails and cannot slip by."""
    of_threading = {name: getattr(primitives, name) for name in ("Lock", "Event", "Thread")}
    of_runs = ("find_run", "get_run", "all_runs", "event_stamps", "note_store_marked")
    random, pack_bytes = world.random, world.plan.pack_bytes
    return [
        (time, SimpleNamespace(monotonic=primitives.now, time=primitives.now, sleep=primitives.sleep)),
        (threading, SimpleNamespace(**of_threading, TIMEOUT_MAX=threading.TIMEOUT_MAX, get_ident=getcurrent)),
        (queue, SimpleNamespace(SimpleQueue=primitives.SimpleQueue, Empty=queue.Empty)),
        (concurrent.futures.Future, primitives.Future),
        (concurrent.futures.ThreadPoolExecutor, primitives.ThreadPoolExecutor),
        (secrets, SimpleNamespace(token_urlsafe=lambda size: random.randbytes(size).hex())),
        (threads.run_soon, primitives.run_soon),
        (threads.keep_threads, lambda: lambda: None),
        (threads.hears_signals, lambda: False),
        (link.finalize, lambda *arguments: SimpleNamespace()),
        (signals.remove_idle_handlers, lambda: None),
        (retry._jitter, random),
        (checkpoint.DEFAULT_TIMEOUT, 5.0),
        (protection.PATIENCE_SECONDS, 1.0),  # outages and stalls last for up to six seconds
        (
            run_folder.RunFolder,
            functools.partial(run_folder.RunFolder, random_bytes=random.randbytes, pack_bytes=pack_bytes),
        ),
        (open_store, lambda url, run: SimulatedStore(world)),
        (Database, functools.partial(SimulatedDatabase, world)),
        (Journal, SimulatedJournal),
        (min_ages.announce_min_age, lambda *arguments: None),
        (min_ages.announced_min_age, lambda database, run: 0),
        (keep_for.keep_for, lambda database, run: 0),
        (JobQueries, queries.JobQueries),
        (RedoQueries, redo_queries.RedoQueries),
        (collector.CollectionQueries, queries.CollectionQueries),
        *((getattr(runs, name), getattr(queries, name)) for name in of_runs),
    ]


@contextmanager
def swapped(world):
    stand_ins = {id(real): stand_in for real, stand_in in _stand_ins(world)}
    logger = logging.getLogger("prefix_ledger")
    with ExitStack() as stack:
        for module in _modules():
            changes = {name: stand_ins[id(value)] for name, value in vars(module).items() if id(value) in stand_ins}
            if "PAGE" in vars(module):
                changes["PAGE"] = world.plan.page
            if changes:
                stack.enter_context(patch.multiple(module, **changes))
        stack.enter_context(patch.multiple(logger, handlers=[world.judge], propagate=False))
        yield
