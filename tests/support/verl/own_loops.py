"""An agent loop as a user would write one, with settings and an observation of its own."""

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from tests.support.verl import notes
from tests.support.verl.stand_ins import naming_its_sample


@register("own")
class OwnLoop(AgentLoopBase):
    @naming_its_sample
    async def run(self, sampling_params, **row):
        plan, prompt = notes.plan(), await self.ct_build_initial_tokens(list(row["raw_prompt"]))
        sampling = {**sampling_params, **plan.get("sampling", {})}
        output = await self.server_manager.generate(
            "own", prompt_ids=prompt, sampling_params=sampling, image_data=plan.get("images")
        )
        observation = plan.get("observation", [])
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=output.token_ids + observation,
            response_mask=[1] * len(output.token_ids) + [0] * len(observation),
            response_logprobs=output.log_probs and output.log_probs + [0.0] * len(observation),
            routed_experts=output.routed_experts,
            extra_fields=output.extra_fields,
            metrics={},
        )
