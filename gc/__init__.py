"""The collector: it deletes the payloads that nothing can need again."""

from prefix_ledger.gc.collector import Collector, collect
from prefix_ledger.gc.report import Problem, Report

__all__ = ["Collector", "Problem", "Report", "collect"]
