"""A real `prefix-ledger serve`, and clients of it."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx
import psycopg

from tests.support.processes import PROGRAM, free_port, kill_group, spawn, wait_until


class Gateway:
    """`with Gateway(...) as gateway` starts it. After `kill`, `start` brings it back on the same port."""

    def __init__(self, url, folder, *options, run="job", env=None, starts=True, program=(PROGRAM,)):
        port = free_port()
        self.url, self.database, self.log = f"http://127.0.0.1:{port}", url, folder / f"gateway-{port}.log"
        place = ["--run", run, "--port", port, "--url", url, "--store", folder / "store"]
        self._arguments = [*program, "serve", *place, *options]
        self._env, self._stack, self._starts = env, ExitStack(), starts
        self.http = httpx.Client(base_url=self.url, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))

    def __enter__(self):
        return self.start() if self._starts else self

    def __exit__(self, *_):
        self._stack.close()
        self.http.close()
        print(self.log.read_text() if self.log.exists() else "", file=sys.stderr)

    def start(self, *more):
        output = self._stack.enter_context(self.log.open("w"))
        command = spawn(*self._arguments, *more, env=self._env, stdout=output, stderr=subprocess.STDOUT)
        self.process = self._stack.enter_context(command)
        wait_until(lambda: self.process.poll() is not None or "Serving run" in self.log.read_text())
        assert self.process.poll() is None, self.log.read_text()
        return self

    def launch(self, *options):
        """Starts it with a command that only waits for `end`, so that the test can ask in the command's place."""
        self._status = self.log.with_suffix(".status")
        self._status.unlink(missing_ok=True)
        script = 'until [ -s "$0" ]; do sleep 0.02; done; exit $(cat "$0")'
        return self.start(*options, "--", "sh", "-c", script, self._status)

    def end(self, status):
        """Has the command exit so, and gives all that the gateway has said."""
        self._status.write_text(str(status))
        assert self.process.wait(120) == status
        self._stack.close()
        return self.log.read_text()

    def kill(self):
        kill_group(self.process)
        self._stack.close()

    def post(self, path, body, **headers):
        return self.http.post(path, json=body, headers={name.replace("_", "-"): v for name, v in headers.items()})

    def ask(self, path, body, **headers):
        response = self.post(path, body, **headers)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, body, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with self.http.stream("POST", path, json={**body, "stream": True}, headers=headers) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])

    def metric(self, name):
        found = re.search(rf"^prefix_ledger_serve_{re.escape(name)} (.*)", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def query(self, statement):
        with psycopg.connect(self.database) as sql:
            return sql.execute(statement).fetchall()

    def wait_for_durable(self, tokens, run=None):
        """Until the unfinished calls have so many tokens in the ledger."""
        statement = "SELECT coalesce(sum(tokens), 0) FROM ledger.calls WHERE state <> 'sealed'"
        statement += f" AND run = '{run}'" if run else ""
        wait_until(lambda: self.query(statement)[0][0] == tokens, interval=0.1)


def joined(events):
    """The text, ids, log-probabilities and finish reasons that a stream's only choice adds up to."""
    choices = [choice for event in events for choice in event["choices"]]
    listed = [choice.get("logprobs") or {} for choice in choices]
    return {
        "text": "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in choices),
        "ids": [token for choice in choices for token in choice.get("token_ids") or ()],
        "logprobs": [
            logprob
            for each in listed
            for logprob in each.get("token_logprobs") or [entry["logprob"] for entry in each.get("content", ())]
        ],
        "finish": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
    }
