"""A tool without a state. verl runs this file itself."""

from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse

from tests.support.verl import notes


@function_tool
def double(amount: int) -> int:
    """Doubles.

    Args:
        amount: What.
    """
    notes.note("doubled", sample=notes.sample.get())
    if images := notes.plan().get("images"):
        return ToolResponse(image=images)
    return 2 * amount + notes.plan().get("drift", 0)
