"""Every exception that the product raises on purpose. None carries a token, a prompt or a password."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar


class LedgerError(Exception):
    """The base of all errors. `code` names the kind, `details` has the facts, and the text says what to do next."""

    code: ClassVar[str] = "ledger_error"
    advice: ClassVar[str] = ""

    def __init__(self, message: str = "", details: Mapping[str, Any] | None = None) -> None:
        self.message = message
        self.details = dict(details or {})
        super().__init__(message, self.details)

    def __str__(self) -> str:
        return f"{self.message.rstrip('.')}. {self.advice}" if self.advice else self.message


class UsageError(LedgerError, ValueError):
    """An argument, setting or input file is wrong. Nothing was changed."""

    code = "usage"


class Unreachable(LedgerError):
    """The database, the store or an engine did not answer. Trying again later is safe."""

    code = "unreachable"


class DatabaseUnreachable(Unreachable):
    code = "database_unreachable"


class StoreUnreachable(Unreachable):
    code = "store_unreachable"


class EngineUnreachable(Unreachable):
    """The server gave no token in all the tries that were allowed."""

    code = "engine_unreachable"


class Interrupted(EngineUnreachable):
    """A source of tokens raises this for a failure that another try may cure.

    `is_answer` says that the server is there, so that the request may be at fault. `status` is its code for the
    failure, and `reply` what it answered, which may quote the prompt and is therefore no part of the text.
    """

    code = "interrupted"

    def __init__(
        self,
        message: str = "",
        details: Mapping[str, Any] | None = None,
        *,
        is_answer: bool = False,
        status: int | None = None,
        reply: Any = None,
    ) -> None:
        super().__init__(message, details)
        self.is_answer, self.status, self.reply = is_answer, status, reply


class EngineFault(LedgerError):
    """The engine's answer cannot be trusted, and asking again would not help."""

    code = "engine_fault"


class DatabaseRefused(LedgerError):
    """PostgreSQL answered with an error that trying again would not cure, such as a missing grant."""

    code = "database_refused"


class SchemaMismatch(LedgerError):
    """The database, or an event in it, is of another version than this package reads."""

    code = "schema_mismatch"


class WrongWeights(UsageError):
    """The weights that a job has loaded are not those of the checkpoint that it restarts from."""

    code = "wrong_weights"
    advice = (
        "Load all of the saved weights before you open the job, and save them in the precision that they are trained "
        "in. To go on from these instead, and give up the work since that checkpoint, pass forward=False."
    )


class Departed(LedgerError):
    """An agent has not gone the way that is stored of its rollout, and cannot go on from there."""

    code = "departed"
    advice = "Supersede the rollout without carry, and run the agent again."


class HistoryRewound(LedgerError):
    """The database has lost events that were once committed."""

    code = "history_rewound"
    advice = (
        "The database was restored from a backup, or failed over to a lagging standby. "
        "Stop every job and collector, and then see `prefix-ledger accept-loss --help`."
    )


class DamagedLog(LedgerError):
    """A log or its export is cut, altered, or has an event that cannot follow those before it."""

    code = "damaged_log"


class WrongStore(LedgerError):
    """The run's folder belongs to another run, or lacks the mark that it should have."""

    code = "wrong_store"


class PayloadError(LedgerError):
    """What the store gave back is not what the ledger recorded."""

    code = "payload_error"


class PayloadMissing(PayloadError):
    code = "payload_missing"


class PayloadCorrupt(PayloadError):
    code = "payload_corrupt"


class NotRecorded(LedgerError):
    """`why` was asked about a name that the run does not know."""

    code = "not_recorded"


class NotArchivable(LedgerError):
    code = "not_archivable"
    advice = "No event was removed."


class NotRemovable(LedgerError):
    code = "not_removable"
    advice = "Nothing was deleted."


class Refusal(LedgerError):
    """The ledger refused a command, which changed nothing. There is one subclass per code of the protocol."""


class Invalid(Refusal, UsageError):
    code = "invalid"


class UnknownRun(Refusal):
    code = "unknown_run"
    advice = "Check the name and the database, or start the run first."


class IdConflict(Refusal):
    code = "id_conflict"
    advice = "Give each command an id of its own."


class RunExists(Refusal):
    code = "run_exists"
    advice = "Restore it, or choose another name."


class NameTaken(RunExists):
    advice = "An import replaces nothing: load it into another ledger."


class RunReadOnly(Refusal):
    code = "run_read_only"
    advice = "It can be queried but not changed."


class Fenced(Refusal):
    """A newer process has taken this one's place."""


class StaleLaunch(Fenced):
    code = "stale_launch"
    advice = "This process belongs to a launch that is over, and should exit."


class StaleIncarnation(Fenced):
    code = "stale_incarnation"
    advice = "Another process has joined as this shard, and this one should exit."


class NoCheckpoint(Refusal):
    code = "no_checkpoint"
    advice = "Name a checkpoint, or restore from scratch."


class ForwardUnavailable(Refusal):
    code = "forward_unavailable"
    advice = "Restore without `forward`, which gives up the work since the checkpoint."


class UnknownShard(Refusal):
    code = "unknown_shard"
    advice = "Use one of the run's shards, or reshard first."


class ShardNotEmpty(Refusal):
    code = "shard_not_empty"
    advice = "Move or retire its rollouts."


class RolloutExists(Refusal):
    code = "rollout_exists"
    advice = "Continue it, or choose another name."


class RolloutRetired(Refusal):
    code = "rollout_retired"
    advice = "Stop working on it; a new rollout needs a new name."


class UnknownRollout(Refusal):
    code = "unknown_rollout"
    advice = "Admit it first."


class RolloutComplete(Refusal):
    code = "rollout_complete"
    advice = "Retire it, or supersede it to open it again."


class StaleAttempt(Refusal):
    code = "stale_attempt"
    advice = "Drop this attempt's work and ask the shard for its rollouts again."


class CallsUnsealed(Refusal):
    code = "calls_unsealed"
    advice = "Seal them, or leave them out of the trajectory."


class CallTaken(Refusal):
    code = "call_taken"
    advice = "Continue the call where it is held, or supersede the attempt."


class PrefixAvailable(Refusal):
    code = "prefix_available"
    advice = "Consume it, or begin with a reason to restart."


class NothingToConsume(Refusal):
    code = "nothing_to_consume"
    advice = "Begin the call instead."


class CallNotHeld(Refusal):
    code = "call_not_held"
    advice = "Begin or consume it first."


class AlreadySealed(Refusal):
    code = "already_sealed"
    advice = "Use its result."


class KeyReused(Refusal):
    code = "key_reused"
    advice = "Write the payload again under a new key."


class OffsetMismatch(Refusal):
    code = "offset_mismatch"
    advice = "Cut from where the prefix ends."


class OverBudget(Refusal):
    code = "over_budget"
    advice = "Ask the engine for no more than the call's remaining tokens."


class WeightsRegressed(Refusal):
    code = "weights_regressed"
    advice = (
        "Use the newer weights. After a restart, first learn again from the earlier batches in their order; if you "
        "cannot, restart with forward=False, or ask for the call with on_mismatch='restart'."
    )


_IF_THE_CALL_HAS_CHANGED = (
    "If a tool has changed the prompt, keep its result with rollout.once. "
    'If you have changed the job, change its fingerprint. Or pass on_mismatch="restart" to start the call afresh.'
)


class TokenCountMismatch(Refusal):
    code = "token_count_mismatch"
    advice = f"Send the same tokens as before. {_IF_THE_CALL_HAS_CHANGED}"


class AdmissionMismatch(Refusal):
    code = "admission_mismatch"
    advice = f"Ask with the same prompt and settings as before. {_IF_THE_CALL_HAS_CHANGED}"


class PrefixMismatch(Refusal):
    code = "prefix_mismatch"
    advice = "The output must begin with the tokens that were cut; otherwise supersede the attempt without carry."


class CheckpointDue(Refusal):
    code = "checkpoint_due"
    advice = "Send this shard's fragment, then try again."


class CheckpointOpen(Refusal):
    code = "checkpoint_open"
    advice = "Commit or abort it first."


class CheckpointUnavailable(Refusal):
    code = "checkpoint_unavailable"
    advice = "List the run's checkpoints and choose one in the right state."


class CheckpointPinned(Refusal):
    code = "checkpoint_pinned"
    advice = "Unpin it first."


class CheckpointInUse(Refusal):
    code = "checkpoint_in_use"
    advice = "Commit a newer checkpoint, or finish the run first."


class DuplicateFragment(Refusal):
    code = "duplicate_fragment"
    advice = "The first one stands; send nothing more for this checkpoint."


class FragmentDigestMismatch(Refusal):
    code = "fragment_digest_mismatch"
    advice = "Compute the digest over exactly the fragment that is sent."


class FragmentMismatch(Refusal):
    code = "fragment_mismatch"
    advice = "List each running call with a prefix that the ledger has accepted."


class FragmentIncomplete(Refusal):
    code = "fragment_incomplete"
    advice = "List every call that the shard is running."


class MissingFragments(Refusal):
    code = "missing_fragments"
    advice = "Check that those shards are alive and contribute to checkpoints."


class NotCondemned(Refusal):
    code = "not_condemned"
    advice = "Delete only what `condemn` has listed."


_KINDS = [kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, LedgerError)]
_OF_THE_COMMAND_LINE = (NameTaken, NotArchivable, NotRecorded, NotRemovable)

REFUSALS = {kind.code: kind for kind in _KINDS if issubclass(kind, Refusal) and "code" in vars(kind)}

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = sorted(kind.__name__ for kind in _KINDS if kind not in _OF_THE_COMMAND_LINE)


def refusal_from(answer: Mapping[str, Any]) -> Refusal:
    """The exception for an answer that is not ok."""
    return REFUSALS.get(answer["code"], Refusal)(answer["message"], answer["details"])


def answer_from(refusal: Refusal) -> dict[str, Any]:
    return {"ok": False, "code": refusal.code, "message": refusal.message, "details": refusal.details}
