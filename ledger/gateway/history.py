"""What `previous_response_id` refers to, for when the server no longer knows.

A delivered sample cannot be read in the same launch, so each stored response has a rollout of its own. It holds that
turn's input and output, and the id of the turn before.
"""

from __future__ import annotations

import time
import zlib
from contextlib import suppress

import orjson

from prefix_ledger import errors
from prefix_ledger.gateway import conversation, storage
from prefix_ledger.gateway.records import Records
from prefix_ledger.gateway.requests import RESPONSES, Json, Request
from prefix_ledger.gateway.tape import Tape

HISTORY = "response."


class History:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.used_at: dict[str, float] = {}  # of this gateway's own

    def _name(self, api_key: str, response_id: object) -> str:
        return HISTORY + self._records.digest(api_key, response_id)

    async def keep(self, api_key: str, request: Request, tape: Tape) -> None:
        if request.route != RESPONSES or request.body.get("store") is False or not tape.summary.get("id"):
            return
        name, now = self._name(api_key, tape.summary["id"]), time.time()
        if name not in self.used_at:
            response = tape.final_response()
            items = [*conversation.messages_of(request), *response["output"]]
            turn = {"before": request.body.get("previous_response_id"), "items": items}
            with suppress(errors.RolloutRetired, errors.RolloutExists):
                rollout = await self._records.shard.rollout(name, {"launch": self._records.run.launch, "at": int(now)})
                if not rollout.done:
                    await storage.put(rollout, "turn", zlib.compress(orjson.dumps(turn), 1))
                    await rollout.complete(calls=[])
        self.used_at[name] = now

    async def spelled_out(self, api_key: str, request: Request) -> Json | None:
        """The request's body with the earlier turns in its input, if they are all here."""
        before = request.body.get("previous_response_id") if request.route == RESPONSES else None
        turns, seen = [conversation.messages_of(request)], set()
        while before and (name := self._name(api_key, before)) not in seen:
            seen.add(name)
            if (trajectory := await self._records.read(name)) is None:
                return None
            turn = orjson.loads(zlib.decompress(storage.get(trajectory.results, "turn") or b""))
            turns.append(turn["items"])
            before = turn["before"]
        self.used_at |= dict.fromkeys(seen & self.used_at.keys(), time.time())
        body = {name: value for name, value in request.body.items() if name != "previous_response_id"}
        return body | {"input": [item for turn in reversed(turns) for item in turn]} if seen else None

    async def drop_unused(self, since: float) -> None:
        unused = [name for name, at in self.used_at.items() if at < since]
        for name in unused:
            del self.used_at[name]
        await self._records.retire(unused, "dropped")
