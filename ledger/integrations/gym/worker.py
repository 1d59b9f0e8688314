"""Gym's side of a call that the gateway generates: the parent's tokens before it, and staging after it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nemo_gym.token_id_capture.adapters.vllm import VLLMCaptureAdapter
from nemo_gym.token_id_capture.staging import records
from nemo_gym.token_id_capture.staging.capture import CaptureError, RolloutTokenCapture
from pydantic import ValidationError

from prefix_ledger.core import errors
from prefix_ledger.integrations.gym import StagingSink, StagingSource
from prefix_ledger.integrations.gym.rows import GymAttempt, Row


class CaptureWorker(StagingSink, StagingSource):
    """Its methods block. Gym's own code builds and checks what is staged."""

    def admit(self, field: object) -> CapturedCall:
        """`field` is the request's `ng_capture`."""
        try:
            admission = records.CaptureAdmission.model_validate(field)
        except ValidationError:
            raise errors.UsageError("`ng_capture` is not an admission of NeMo Gym 0.7") from None
        chain = (token for call in self.fetch(admission.staging_chain) for token in call.token_ids_delta)
        prefix = admission.required_prefix_token_ids or list(chain)
        return CapturedCall(self, admission, GymAttempt.named(admission.rollout_id), prefix)

    def holder(self, attempt: GymAttempt, sample: str) -> str | None:
        """The model call of this attempt for which the gateway's `sample` has been staged, if any."""
        rows = self._calls.named({attempt.rollout}, {attempt.call("sample", sample)})
        return next((str(row.meta["model_call_id"]) for row in rows), None)


@dataclass(frozen=True, repr=False)
class CapturedCall:
    """`prefix` has the tokens that the call's prompt must begin with."""

    worker: CaptureWorker
    admission: records.CaptureAdmission
    attempt: GymAttempt
    prefix: list[int]

    def stage(self, sample: str, weight_version: int, response: dict[str, Any]) -> dict[str, Any]:
        """Gives `ng_commit_coords`. If staging fails they say so, and Gym then marks the rollout as failed."""
        note = Row.note(self.attempt.call("sample", sample), {"model_call_id": self.admission.model_call_id})
        capture = RolloutTokenCapture(
            sink=_SinkWithNote(self.worker, note),
            weight_version_fn=lambda: weight_version,
            adapter=VLLMCaptureAdapter(),
        )
        try:
            call = capture.begin_call(self.admission, prefix_token_ids=self.prefix)
        except CaptureError as error:
            raise errors.UsageError(str(error)) from None
        coords: dict[str, Any] = capture.complete_call_from_response(call, response).model_dump(mode="json")
        return coords


@dataclass(frozen=True)
class _SinkWithNote:
    sink: StagingSink
    note: Row

    def stage(
        self, record: records.StagedCallRecord, *, attachments: Mapping[str, Any] | None = None
    ) -> records.StageResult:
        return self.sink._stage(record, attachments, self.note)
