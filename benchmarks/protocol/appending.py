"""Cuts in batches and one at a time, against `eventsourcing` and raw PostgreSQL."""

from __future__ import annotations

import itertools
import json
import random
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg
from eventsourcing.persistence import StoredEvent
from eventsourcing.postgres import PostgresApplicationRecorder, PostgresDatastore

from benchmarks.harness import Bench, in_turn, report_speed, timed
from benchmarks.traffic import Traffic, accepted
from prefix_ledger import Ledger
from prefix_ledger.postgres.urls import parameters_of


@contextmanager
def _apply_process(url: str) -> Iterator[Callable[[list[dict[str, Any]]], float]]:
    """Gives a function that times commands from their first byte in to their last answer out."""
    command = [sys.executable, "-m", "prefix_ledger.cli", "apply", "-", "--url", url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        stdin, stdout = process.stdin, process.stdout
        if stdin is None or stdout is None:
            raise RuntimeError("`apply` has no pipes")

        def send(commands: list[dict[str, Any]]) -> float:
            text, answers = "".join(json.dumps(each) + "\n" for each in commands).encode(), list[bytes]()
            writer = threading.Thread(target=lambda: (stdin.write(text), stdin.flush()))
            seconds = timed(lambda: (writer.start(), answers.extend(itertools.islice(stdout, len(commands)))))  # type: ignore[func-returns-value]
            accepted([json.loads(line) for line in answers])
            return seconds

        yield send


def _untuned(cuts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As another client might send them: in any order, and with ids and keys that do not count up."""
    return random.sample([{**cut, "id": str(uuid.uuid4()), "key": uuid.uuid4().hex} for cut in cuts], len(cuts))


def _recorder(url: str) -> PostgresApplicationRecorder:
    place = parameters_of(url)
    recorder = PostgresApplicationRecorder(
        PostgresDatastore(place["dbname"], place["host"], place["port"], place["user"], "")
    )
    recorder.create_table()
    return recorder


def run(bench: Bench) -> None:
    count, rounds = bench.size((8192, 15), (64, 1))
    with (
        bench.database() as url,
        closing(Traffic(url, "job", bench.new_folder())) as traffic,
        psycopg.connect(url, autocommit=True) as raw,
    ):
        traffic.open_calls(count)
        raw.execute("CREATE TABLE raw (position bigint PRIMARY KEY, data jsonb NOT NULL)")
        positions, recorder, stream = itertools.count(), _recorder(url), uuid.uuid4()
        records = [json.dumps(cut) for cut in traffic.cuts()]
        traffic.send([json.loads(record) for record in records])

        def eventsourcing() -> float:
            events = [StoredEvent(stream, next(positions), "cut", record.encode()) for record in records]
            return timed(lambda: recorder.insert_events(events))

        def copy() -> None:
            with raw.cursor().copy("COPY raw FROM STDIN") as rows:
                for record in records:
                    rows.write_row((next(positions), record))

        with _apply_process(url) as send:
            contenders = lambda: send(_untuned(traffic.cuts())), eventsourcing, lambda: timed(copy)
            ours, peer, limit = in_turn(rounds, *contenders)
        recorder.datastore.close()
        report_speed(f"{count:,} cuts through `apply`, against eventsourcing's recorder", ours, peer, count)
        report_speed(f"{count:,} cuts through `apply`, against raw COPY", ours, limit, count)

        singles = bench.size(500, 10)
        with Ledger.connect(url) as ledger:

            def one_at_a_time() -> float:
                cuts = traffic.cuts(traffic.rollouts[:singles])
                return timed(lambda: [accepted(ledger.apply([cut])) for cut in cuts])

            def insert() -> None:
                for record in records[:singles]:
                    raw.execute("INSERT INTO raw VALUES (%s, %s)", (next(positions), record))

            ours, limit = in_turn(rounds, one_at_a_time, lambda: timed(insert))
        report_speed("One cut at a time, against a raw INSERT and commit", ours, limit, singles)
