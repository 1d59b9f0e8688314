"""The shape of each command. They are plain dicts, because a batch has thousands and each ends up as JSON."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from prefix_ledger.core import fields
from prefix_ledger.core.fields import Digest, Identifier, KeyName, Meta, Name, Number, Positive, Text

Command = dict[str, Any]
Answer = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls", "content_filter", "unknown"]
Outcome = Literal["trained", "dropped"]

DEFAULT_KEEP = 2
STAND_IN = "first-checkpoint"  # the shard of the empty checkpoint that a run begins with


@with_config(ConfigDict(strict=True, extra="forbid"))
class _Strict(TypedDict):
    pass


class _ToRun(_Strict):
    op: str
    run: Identifier
    id: NotRequired[Name | None]


class _InLaunch(_ToRun):
    launch: Number


class _OnRollout(_InLaunch):
    rollout: Name
    incarnation: NotRequired[Number | None]


class _OnAttempt(_OnRollout):
    attempt: Number


class OnCall(_OnAttempt):
    call: Name


class Start(_ToRun):
    shards: fields.Shards
    keep: NotRequired[Positive | None]
    store: NotRequired[fields.StoreUrl | None]
    redo: NotRequired[bool | None]
    meta: NotRequired[Meta | None]


class Restore(_ToRun):
    checkpoint: NotRequired[Number | None]
    label: NotRequired[Name | None]
    from_scratch: NotRequired[bool | None]
    forward: NotRequired[bool | None]
    meta: NotRequired[Meta | None]


class Finish(_InLaunch):
    pass


class Join(_InLaunch):
    shard: Identifier


class Reshard(_InLaunch):
    shards: fields.Shards
    moves: NotRequired[fields.Moves | None]


class Admit(_OnRollout):
    shard: Identifier
    meta: NotRequired[Meta | None]


class Supersede(_OnAttempt):
    carry: bool
    reason: NotRequired[Text | None]


class Complete(_OnAttempt):
    calls: fields.Names
    meta: NotRequired[Meta | None]


class Retire(_OnRollout):
    outcome: Outcome
    batch: NotRequired[Number | None]
    attempt: NotRequired[Number | None]
    meta: NotRequired[Meta | None]
    evidence: NotRequired[Meta | None]  # what a client compares in a redo; no rule reads it


class Withdraw(_OnAttempt):
    pass


class Unversioned(_Strict):
    """Where a job's calls give no weight version, only the time at which a payload was recorded tells its weights."""

    after: Number  # a position
    up_to: Number  # the weight version that such calls bear


class EndRedo(_InLaunch):
    weight_version: Number
    reason: NotRequired[Text | None]
    unversioned: NotRequired[Unversioned | None]
    evidence: NotRequired[Meta | None]


class Begin(OnCall):
    admission: Digest
    prompt_tokens: Number
    max_tokens: Positive
    restart: NotRequired[Text | None]
    meta: NotRequired[Meta | None]


class _WithPayload(OnCall):
    key: KeyName
    digest: Digest
    weight_version: Number
    bytes: NotRequired[Number | None]


class Cut(_WithPayload):
    offset: Number
    tokens: Positive


class Consume(OnCall):
    admission: Digest
    prompt_tokens: Number
    weight_version: Number


class Seal(_WithPayload):
    tokens: Number
    prefix_tokens: Number
    prefix_digest: Digest | None
    finish_reason: FinishReason
    stop_reason: NotRequired[fields.StopReason | None]
    reasoning_tokens: NotRequired[Number | None]
    meta: NotRequired[Meta | None]


class Prepare(_InLaunch):
    weight_version: Number
    label: NotRequired[Name | None]
    meta: NotRequired[Meta | None]
    last: NotRequired[bool | None]  # tells draining shards that they may exit after this one; no rule reads it
    evidence: NotRequired[Meta | None]


class IndexEntry(_Strict):
    rollout: Name
    call: Name
    attempt: Number
    tokens: Number
    digest: Annotated[Digest | None, Field(default=None)]


class ShardState(_Strict):
    key: KeyName
    digest: Digest


def _each_call_once(entries: list[IndexEntry]) -> list[IndexEntry]:
    fields.no_repeats([(entry["rollout"], entry["call"]) for entry in entries])
    return entries


class OnCheckpoint(_InLaunch):
    checkpoint: Number


class Fragment(OnCheckpoint):
    shard: Identifier
    incarnation: Number
    calls: Annotated[list[IndexEntry], fields.LONG_LIST, AfterValidator(_each_call_once)]
    state: NotRequired[ShardState | None]
    digest: Digest
    report: NotRequired[Meta | None]


class Release(_ToRun):
    checkpoint: Number
    launch: NotRequired[Number | None]


class Pin(Release):
    pinned: bool


class OnKeys(_ToRun):
    keys: fields.KeyNames


class Hold(_ToRun):
    name: Name
    held: bool
    reason: NotRequired[Text | None]


SHAPES: dict[str, type] = {
    "start": Start,
    "restore": Restore,
    "finish": Finish,
    "join": Join,
    "reshard": Reshard,
    "admit": Admit,
    "supersede": Supersede,
    "complete": Complete,
    "retire": Retire,
    "withdraw": Withdraw,
    "end_redo": EndRedo,
    "begin": Begin,
    "cut": Cut,
    "consume": Consume,
    "seal": Seal,
    "prepare": Prepare,
    "fragment": Fragment,
    "commit": OnCheckpoint,
    "abort": OnCheckpoint,
    "pin": Pin,
    "release": Release,
    "condemn": OnKeys,
    "deleted": OnKeys,
    "hold": Hold,
}
