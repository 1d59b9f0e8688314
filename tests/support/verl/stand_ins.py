"""verl loads this as the model's `external_lib`. It registers the stand-ins, and names each request's sample."""

from verl.experimental.agent_loop import AgentLoopWorker
from verl.workers.rollout.llm_server import LLMServerClient

from tests.support.verl import notes, server  # noqa: F401

_stock = AgentLoopWorker._run_agent_loop


async def _run_agent_loop(self, sampling, trajectory, **row):
    kind = "validation-" if trajectory["validate"] else ""
    notes.sample.set(f"{kind}row{int(row['index'])}.{row['session_id']}")
    return await _stock(self, sampling, trajectory, **row)


AgentLoopWorker._run_agent_loop = _run_agent_loop
LLMServerClient._vllm_request_id = lambda self, request_id: notes.sample.get() or request_id
