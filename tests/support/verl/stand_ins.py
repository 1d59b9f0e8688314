"""verl loads this as the model's `external_lib`. It registers the stand-ins, and names each request's sample."""

import os

from verl.experimental.agent_loop import SingleTurnAgentLoop, ToolAgentLoop
from verl.workers.rollout.llm_server import LLMServerClient

from tests.support.verl import notes, server  # noqa: F401


def naming_its_sample(run):
    async def named(self, sampling, **row):
        notes.sample.set(f"{row['data_source']}{int(row['index'])}.{row['session_id']}")
        return await run(self, sampling, **row)

    return named


for loop in (SingleTurnAgentLoop, ToolAgentLoop):
    loop.run = naming_its_sample(loop.run)
LLMServerClient._vllm_request_id = lambda self, request_id: notes.sample.get() or request_id

if notes.FOLDER in os.environ and (patience := notes.plan().get("patience")):
    from prefix_ledger import Retry
    from prefix_ledger.client import protection  # which an older release, also run here, does not have

    protection.Retry = lambda **_: Retry(timeout=patience)  # so that a test of an outage does not wait for minutes
