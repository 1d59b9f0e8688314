"""Small `generate` jobs: their prompts, what they must give, and a pool that spares the cost of processes."""

import json
import queue
import threading

from prefix_ledger.engines import Request, noise_seed, open_engine
from prefix_ledger.jobs.generate.shards.pool import ShardPool
from prefix_ledger.jobs.generate.shards.worker import work

CANARY = "Zanzibar"


def write_prompts(path, count):
    path.write_text("".join(json.dumps({"id": f"q{n}", "prompt": f"{CANARY} {n}"}) + "\n" for n in range(count)))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_results(path):
    """Without the fields that only say that a line is sound."""
    lines = read_lines(path)
    assert all(line.pop("error") == "" and len(line.pop("fingerprint")) == 16 for line in lines)
    return lines


def expected_results(count, samples=1, max_tokens=256, temperature=1.0, seed=0):
    """From the synthetic engine alone, with no ledger and no job."""
    results = []
    with open_engine("synthetic") as engine:
        for n in range(count):
            for sample in range(samples):
                prompt, noise = engine.tokenizer.encode(f"{CANARY} {n}"), noise_seed(seed, f"p{n}.s{sample}")
                engine.add(Request("call", prompt, [], max_tokens, temperature, noise))
                outputs = []
                while engine.active:
                    outputs += engine.step()
                ids = [token for output in outputs for token in output.ids]
                results.append(
                    {
                        "id": f"q{n}",
                        "sample": sample,
                        "text": engine.tokenizer.decode(ids),
                        "token_ids": ids,
                        "logprobs": [logprob for output in outputs for logprob in output.logprobs],
                        "finish_reason": outputs[-1].finish_reason,
                    }
                )
    return results


class _Closed(BaseException):
    pass


class ThreadPool(ShardPool):
    """A shard ends at its next look at its inbox after `close`."""

    def __init__(self, url, **options):
        self._url, self._options = url, options
        self._news, self._inboxes, self._threads = queue.SimpleQueue(), {}, []
        self._closed = False

    def start(self, orders):
        pool = self

        class Inbox(queue.Queue):
            def get(self, *args, **options):
                if pool._closed:
                    raise _Closed
                return super().get(*args, **options)

        def live(inbox):
            try:
                work(orders, self._url, inbox, lambda news: self._news.put((orders.shard, news)), **self._options)
            except _Closed:
                return

        self._inboxes[orders.shard] = Inbox()
        self._threads.append(threading.Thread(target=live, args=[self._inboxes[orders.shard]], daemon=True))
        self._threads[-1].start()

    def send(self, shard, work):
        self._inboxes[shard].put(work)

    def news(self, timeout):
        try:
            return [self._news.get(timeout=timeout), *(self._news.get() for _ in range(self._news.qsize()))]
        except queue.Empty:
            return []

    def kill(self, shard):
        raise AssertionError("a thread cannot be killed")

    def close(self):
        self._closed = True
        for thread in self._threads:
            thread.join()
