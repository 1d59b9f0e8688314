"""A reward function and a tool with a state, as a user would write them."""

import time
from collections import Counter
from fractions import Fraction

from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

from tests.support.verl import notes

SECONDS = 0.13  # so a batch of eight is slow enough to be stored
SCALE = 1


def compute_score(solution_str, ground_truth, extra_info, **_):
    """The plan can make some rows worthless, which gets their groups filtered, and can make it fail on long answers."""
    plan, index = notes.plan(), int(extra_info["index"])
    notes.note("rewarded", index=index)
    time.sleep(SECONDS)
    if index in plan.get("unscored", []):
        return float("nan")
    if index in plan.get("failing", []) and len(solution_str) >= 48:
        raise TimeoutError("the judge is away")
    if index in plan.get("worthless", []):
        return 0.0
    score = sum(map(solution_str.count, ground_truth)) + len(solution_str) / 64 + int(extra_info.get("total", 0)) / 8
    return {"score": SCALE * score, "length": len(solution_str)}


class Tally(BaseTool):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._totals = Counter()

    async def execute(self, instance_id, parameters, agent_data):
        notes.note("tallied", sample=notes.sample.get())
        self._totals[agent_data.request_id] += parameters["amount"] + notes.plan().get("drift", 0)
        total = self._totals[agent_data.request_id]
        agent_data.extra_fields["total"] = Fraction(total) if notes.plan().get("fractions") else total
        return ToolResponse(text=str(total)), 0.5, {}
