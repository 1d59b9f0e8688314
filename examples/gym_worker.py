"""A generation worker behind NeMo Gym that is killed in mid-call, and continues that call in the next launch.

python examples/gym_worker.py

It needs the extra `gym`, and uses PREFIX_LEDGER_URL or the embedded server. The model is the synthetic one. Gym's
capture code is the real one, called directly where a job would have HTTP between the agent, Gym and the worker.
"""

import asyncio
import multiprocessing
import os
import signal
import uuid

from nemo_gym.token_id_capture import CaptureContext, reset_token_sink, resolve_parent, set_token_sink
from nemo_gym.token_id_capture.external_capture import VLLMWorkerCaptureHandler
from nemo_gym.token_id_capture.sink import NG_CAPTURE_FIELD, NG_COMMIT_COORDS_FIELD
from nemo_gym.token_id_capture.staging.capture import RolloutTokenCapture
from nemo_gym.token_id_capture.staging.rebuild import linearize
from nemo_gym.token_id_capture.staging.records import CaptureAdmission, RolloutManifest

from prefix_ledger import Ledger
from prefix_ledger.engines import Request, open_engine
from prefix_ledger.gc import collect
from prefix_ledger.integrations.gym import CaptureLedger, StagingSink, StagingSource, rollout_name

QUESTIONS = ["Where does the river go?", "And then?", "Who keeps the lamp?"]
WEIGHT_VERSION = 0


def generation_of(rollout_id):
    """The rollout that holds the worker's cuts. Gym's retry drops what was captured, and must not drop these."""
    return f"{rollout_name(rollout_id)}/generation"


class Worker:
    """What an inference server does with a request from Gym."""

    def __init__(self, ledger, run, after_step):
        self.shard = ledger.join(run.name, "w0", launch=run.launch)
        self.shard.watch()
        self.sink, self.source = StagingSink(run.name, launch=run.launch), StagingSource(run.name, launch=run.launch)
        self.capture = RolloutTokenCapture(sink=self.sink, weight_version_fn=lambda: WEIGHT_VERSION)
        self.engine, self.after_step = open_engine("synthetic"), after_step

    def serve(self, request):
        admission = CaptureAdmission.model_validate(request[NG_CAPTURE_FIELD])
        context = [token for call in self.source.fetch(admission.staging_chain) for token in call.token_ids_delta]
        prompt = context + self.engine.tokenizer.encode(request["messages"][-1:])
        active = self.capture.begin_call(admission, prefix_token_ids=context)
        # Gym's `model_call_id` is new in each attempt. The turn's number is not.
        result = self.generate(generation_of(admission.rollout_id), f"turn-{len(admission.staging_chain)}", prompt)
        coords = self.capture.complete_call(
            active, prompt_token_ids=prompt, generated_token_ids=result.ids, generated_logprobs=result.logprobs
        )
        message = {"role": "assistant", "content": self.engine.tokenizer.decode(result.ids)}
        return {"id": uuid.uuid4().hex, "choices": [{"message": message}], NG_COMMIT_COORDS_FIELD: coords.model_dump()}

    def generate(self, name, turn, prompt):
        rollout = next(rollout for rollout in self.shard.rollouts() if rollout.name == name)
        call = rollout.call(turn, prompt, max_tokens=32, weight_version=WEIGHT_VERSION, on_mismatch="restart")
        print(f"{name} {turn}: {call.tokens} tokens were kept", flush=True)
        if not call.done:
            self.engine.add(Request(turn, prompt, call.ids, call.remaining))
        while not call.done:
            for output in self.engine.step():
                call.append(output.ids, output.logprobs)
                if output.finish_reason:
                    call.seal(output.finish_reason)
            self.after_step(call)
        return call.result

    def close(self):
        self.sink.close()
        self.source.close()
        self.shard.close()


async def model_call(calls, worker, rollout_id, messages):
    """What Gym's model server does with a request from an agent."""
    context = CaptureContext(rollout_id, uuid.uuid4().hex, token_sink=None, lineage_store=calls, external_staging=True)
    handler, token = VLLMWorkerCaptureHandler(), set_token_sink(context)
    try:
        await resolve_parent(messages)
        response = await asyncio.to_thread(worker.serve, handler.prepare_request({"messages": messages}))
        handler.prepare_response(response)
        await handler.finalize_response(response)
    finally:
        reset_token_sink(token)
    return response["choices"][0]["message"]


async def play(run, worker, rollout_id):
    """An agent's conversation, and then the training row that Gym rebuilds from it."""
    run.admit(generation_of(rollout_id), shard="w0")
    calls, messages = CaptureLedger(run.name, launch=run.launch), []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        messages.append(await model_call(calls, worker, rollout_id, messages))
    await calls.complete(rollout_id, {"reward": 1.0})
    records = RolloutManifest.model_validate(await calls.manifest(rollout_id)).records
    await calls.close()
    snapshots = worker.source.fetch([record.staging_key for record in records])
    return linearize(rollout_id, snapshots, records, terminal_hint=records[-1].model_call_id)


def launch(name, rollout_ids, *, die=False):
    def after_step(call):
        if die and (call.name, call.tokens) == ("turn-1", 10):
            run.prepare(WEIGHT_VERSION).commit()
            os.kill(os.getpid(), signal.SIGKILL)

    with Ledger.connect() as ledger:
        run = ledger.start_or_restore(name, shards=["gym", "w0"])
        ledger.join(name, "gym", launch=run.launch).watch()  # answers checkpoints for the captured calls
        worker = Worker(ledger, run, after_step)
        rows = [asyncio.run(play(run, worker, rollout_id)) for rollout_id in rollout_ids]
        run.retire([name_of(each) for each in rollout_ids for name_of in (rollout_name, generation_of)])
        worker.close()
        run.finish()
        for checkpoint in run.checkpoints():
            checkpoint.release()
    return rows


def main():
    name = f"gym-example-{uuid.uuid4().hex[:8]}"
    first = multiprocessing.get_context("spawn").Process(target=launch, args=(name, ["task-0"]), kwargs={"die": True})
    first.start()
    first.join()
    if first.exitcode != -signal.SIGKILL:
        raise SystemExit("The first launch failed before it could be killed.")
    print("The first launch was killed. Gym tries task-0 again, as task-0-a1.")
    resumed, unbroken = launch(name, ["task-0-a1", "unbroken"])
    if (resumed.token_ids, resumed.logprobs) != (unbroken.token_ids, unbroken.logprobs):
        raise SystemExit("The resumed rollout differs from the unbroken one.")
    print(f"Gym rebuilt {len(resumed.token_ids)} tokens, the same as without a crash.")
    print(f"The collector freed {collect(run=name)[0].keys_freed} payloads of run {name}.")


if __name__ == "__main__":
    main()
