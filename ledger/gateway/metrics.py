"""What /metrics shows. No label holds anything that a client sent."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.responses = self._counter("responses", "Responses on the durable routes, by HTTP status.", "status")
        self.samples = self._counter("samples", "Samples by how they started: new, continued or replayed.", "start")
        self.tokens = self._counter("tokens", "Tokens by where they came from: generated or reused.", "source")
        self.restarts = self._counter("restarts", "Unfinished answers that had to be generated from their start.")
        self.engine_failures = self._counter("engine_failures", "Requests to an engine that broke off.")
        meaning = "1 while answers are being saved, and 0 in an outage of the database or the store."
        self.protected = Gauge("prefix_ledger_serve_protected", meaning, registry=self.registry)
        self.running = Gauge("prefix_ledger_serve_running", "Choices being answered now.", registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"prefix_ledger_serve_{name}", meaning, labels, registry=self.registry)

    def value(self, name: str, **labels: str) -> int:
        return int(self.registry.get_sample_value(f"prefix_ledger_serve_{name}", labels) or 0)
