"""NeMo Gym's own capture and rebuild code around a made-up model, on the ledger or on Gym's FileLineageStore."""

import asyncio
import os
import random
import signal
from dataclasses import dataclass
from functools import cache

from nemo_gym.token_id_capture import CaptureContext, FileLineageStore, reset_token_sink, resolve_parent, set_token_sink
from nemo_gym.token_id_capture.external_capture import VLLMWorkerCaptureHandler
from nemo_gym.token_id_capture.fingerprint import FINGERPRINT_VERSION
from nemo_gym.token_id_capture.sink import NG_CAPTURE_FIELD, NG_COMMIT_COORDS_FIELD
from nemo_gym.token_id_capture.staging.capture import RolloutTokenCapture
from nemo_gym.token_id_capture.staging.rebuild import linearize
from nemo_gym.token_id_capture.staging.records import (
    CallRecord,
    CaptureAdmission,
    CaptureLedgerCommit,
    RolloutManifest,
    StageResult,
)
from nemo_gym.token_id_capture.staging.terminal import select_terminal_call

from prefix_ledger.integrations.gym import CaptureLedger, StagingSink, StagingSource

FIRST_TOKEN = 3_141_592_000  # so that a token id is easy to find where it should not be


class MemoryStaging(dict):
    def stage(self, record):
        self[record.staging_key] = record
        return StageResult(ok=True, staging_key=record.staging_key)

    def fetch(self, staging_keys):
        return [self[key] for key in staging_keys]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def staged(rollout_id, call, *, ids=(4, 5), weight_version=0, extras=None):
    """The record that Gym's capture makes of a first call."""
    staging = MemoryStaging()
    capture = RolloutTokenCapture(sink=staging, weight_version_fn=lambda: weight_version)
    capture.complete_call(
        capture.begin_call(CaptureAdmission(rollout_id=rollout_id, model_call_id=call, mode="text")),
        prompt_token_ids=[1, 2, 3],
        generated_token_ids=list(ids),
        generated_logprobs=[-0.1] * len(ids),
        extras=extras,
    )
    (record,) = staging.values()
    return record


def commit(rollout_id, call, *, asked="hello", said="hi", **changes):
    record = staged(rollout_id, call)
    fields = record.model_dump(include=set(CallRecord.model_fields))
    fields |= {"staging_key": record.staging_key, "response_id": f"response-{call}"}
    return CaptureLedgerCommit(
        rollout_id=rollout_id,
        record=CallRecord(**{**fields, "fingerprint_version": FINGERPRINT_VERSION, **changes}),
        staging_chain=[record.staging_key],
        request_items=[user(asked)],
        response_items=[assistant(said)],
    )


@dataclass
class ModelServer:
    calls: object
    sink: object
    source: object

    @classmethod
    def on_the_ledger(cls, url):
        return cls(CaptureLedger("job", url=url), StagingSink("job", url=url), StagingSource("job", url=url))

    @classmethod
    def on_files(cls, folder):
        staging = MemoryStaging()
        return cls(FileLineageStore(folder), staging, staging)

    def close(self):
        asyncio.run(self.calls.close())
        self.sink.close()
        self.source.close()

    def generate(self, request):
        """The worker's part. What it says depends on the conversation alone."""
        messages = request["messages"]
        draws = random.Random(str(messages))
        response = {"id": f"response-{draws.random()}", "choices": [{"message": assistant(f"secret {draws.random()}")}]}
        if NG_CAPTURE_FIELD in request:
            admission = CaptureAdmission.model_validate(request[NG_CAPTURE_FIELD])
            context = [token for call in self.source.fetch(admission.staging_chain) for token in call.token_ids_delta]
            capture = RolloutTokenCapture(sink=self.sink, weight_version_fn=lambda: len(messages) // 4)
            response[NG_COMMIT_COORDS_FIELD] = capture.complete_call(
                capture.begin_call(admission, prefix_token_ids=context),
                prompt_token_ids=context + [FIRST_TOKEN + draws.randrange(999) for _ in range(5)],
                generated_token_ids=[FIRST_TOKEN + draws.randrange(999) for _ in range(7)],
                generated_logprobs=[-draws.random() for _ in range(7)],
                extras={"routed_experts": [[FIRST_TOKEN]]} if len(messages) == 3 else None,
            ).model_dump(mode="json")
        return response

    async def respond(self, messages, after_staging=lambda: None):
        handler = VLLMWorkerCaptureHandler()
        await resolve_parent(messages)
        response = await asyncio.to_thread(self.generate, handler.prepare_request({"messages": messages}))
        after_staging()
        handler.prepare_response(response)
        await handler.finalize_response(response)
        return response

    def turn(self, rollout_id, call, history, after_staging=lambda: None):
        """One model call, under a chosen id. Gives the conversation after it."""
        messages = [*history, user(f"secret question {len(history)}")]
        context = CaptureContext(rollout_id, call, None, self.calls, external_staging=True, admitted_at=1.8e9 / 7)
        token = set_token_sink(context)
        try:
            return [*messages, asyncio.run(self.respond(messages, after_staging))["choices"][0]["message"]]
        finally:
            reset_token_sink(token)

    def play(self, rollout_id, calls, history=()):
        for call in calls:
            history = self.turn(rollout_id, call, history)
        return history

    def manifest(self, rollout_id):
        return asyncio.run(self.calls.manifest(rollout_id))

    def rebuilt(self, rollout_id):
        records = RolloutManifest.model_validate(self.manifest(rollout_id)).records
        snapshots = self.source.fetch([record.staging_key for record in records])
        last = select_terminal_call(records).terminal_model_call_id
        return linearize(rollout_id, snapshots, records, terminal_hint=last)


_of_this_process = cache(ModelServer.on_the_ledger)


def turn_in_this_process(url, rollout_id, call, history):
    return os.getpid(), _of_this_process(url).turn(rollout_id, call, history)


def die_after_staging(url, rollout_id, call, history):
    _of_this_process(url).turn(rollout_id, call, history, lambda: os.kill(os.getpid(), signal.SIGKILL))
