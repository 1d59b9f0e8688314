"""A reward function and a tool with a state, as a user would write them."""

from collections import Counter

from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

from tests.support.verl import notes


def compute_score(solution_str, ground_truth, extra_info, **_):
    """The plan can make some rows worthless, which gets their groups filtered, and can make it fail on long answers."""
    plan, index = notes.plan(), int(extra_info["index"])
    notes.note("rewarded", index=index)
    if index in plan.get("failing", []) and len(solution_str) >= 48:
        raise TimeoutError("the judge is away")
    if index in plan.get("worthless", []):
        return 0.0
    return {"score": sum(map(solution_str.count, ground_truth)) + len(solution_str) / 64, "length": len(solution_str)}


class Tally(BaseTool):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._totals = Counter()

    async def execute(self, instance_id, parameters, agent_data):
        notes.note("tallied", sample=notes.sample.get())
        self._totals[agent_data.request_id] += parameters["amount"] + notes.plan().get("drift", 0)
        return ToolResponse(text=str(self._totals[agent_data.request_id])), 0.5, {}
