"""From one rollout's bytes to its rows, checked against what the ledger recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from prefix_ledger.audit.rollouts.versions import Version
from prefix_ledger.core.errors import PayloadCorrupt, PayloadError
from prefix_ledger.core.once_format import StoredResult, result_name
from prefix_ledger.postgres.queries.stored_rollouts import StoredKey, StoredRollout
from prefix_ledger.stores import chains
from prefix_ledger.stores.payload import Payload, PromptPart, TokenDigest

Row = dict[str, Any]
OnDamage = Callable[[PayloadError], None]


class Contents:
    def __init__(self, rollout: StoredRollout, stored: chains.Stored, on_damage: OnDamage) -> None:
        self._name, self._stored, self._on_damage = rollout.name, stored, on_damage
        self._terminals: dict[str, Payload | PayloadError] = {}
        self._prompts: dict[str, chains.Pieces] = {}  # of the terminal rows whose digests are right
        self._check_terminal_rows([key for key in rollout.keys if key.kind == "terminal"])

    def rows(self, version: Version) -> Iterator[Row]:
        """One for each call. A version that has only results gets one without a call, or they could not be seen."""
        results: dict[str, Any] = {}
        calls: dict[str, list[Payload]] = {}
        for call, keys in version.calls.items():
            try:
                payloads = self._payloads(keys)
                if (name := result_name(call)) is None:
                    calls[call] = payloads
                elif (words := self._prompts.get(keys[-1].key)) is not None:
                    results[name] = StoredResult.from_words(words.joined()).value
            except PayloadError as error:
                details = {**error.details, "rollout": self._name, "call": call}
                self._on_damage(type(error)(f"call {call!r} of rollout {self._name!r}: {error.message}", details))
        is_partial = version.columns["partial"] or len(calls) + len(results) < len(version.calls)
        common = {**version.columns, "partial": is_partial, "results": results}
        for call, payloads in calls.items():
            yield self._call_columns(version.calls[call][-1], payloads) | common
        if results and not calls:
            yield self._call_columns(None, []) | common

    def _call_columns(self, key: StoredKey | None, payloads: list[Payload]) -> Row:
        prompt = None if key is None else self._prompts.get(key.key)
        ids: list[int] = []
        logprobs: list[float] = []
        versions: list[int | None] = []
        for payload in payloads:
            ids += payload.ids
            logprobs += payload.logprobs
            own: list[int | None] = [None] * len(payload.ids)
            for start, end, version in payload.spans:
                own[start - payload.offset : end - payload.offset] = [version] * (end - start)
            versions += own
        return {
            "rollout": self._name,
            "call": key.call if key else None,
            "prompt_tokens": key.prompt_tokens if key else 0,
            "prompt_token_ids": None if prompt is None else prompt.joined().tolist(),
            "first_token": payloads[0].offset if payloads else 0,
            "token_ids": ids,
            "logprobs": logprobs,
            "weight_versions": versions,
            "finish_reason": key.finish_reason if key else None,
            "verified": "checksum" if key and prompt is None else "digest",
        }

    def _payloads(self, keys: list[StoredKey]) -> list[Payload]:
        """Without the prompt there is no digest to check, but each payload must lie where the ledger says."""
        payloads: list[Payload] = []
        reached = None
        for key in keys:
            payload = self._terminals.get(key.key) or chains.decoded(key.key, self._stored)
            if isinstance(payload, PayloadError):
                raise payload
            if reached not in (None, payload.offset) or payload.offset + len(payload.ids) != key.tokens:
                message = f"payload {key.key!r} does not hold the tokens that the ledger has for it"
                raise PayloadCorrupt(message, {"key": key.key})
            payloads.append(payload)
            reached = key.tokens
        return payloads

    def _check_terminal_rows(self, keys: list[StoredKey]) -> None:
        """Puts each prompt together from its base, an earlier call.

        `chains.terminal_rows` does that within one version. Here a base may be in another, and several may have its
        name, so the digest chooses. A row whose base has been collected is left without a prompt.
        """
        waiting: defaultdict[str | None, list[tuple[StoredKey, Payload, PromptPart]]] = defaultdict(list)
        for key in keys:
            try:
                payload, part = chains.decoded_terminal(key.key, self._stored)
                self._terminals[key.key] = payload
                waiting[part.base].append((key, payload, part))
            except PayloadError as error:
                self._terminals[key.key] = error
        bases: list[tuple[str | None, str | None, chains.Pieces]] = [(None, None, chains.Pieces())]
        while bases:
            base, digest, context = bases.pop()
            for key, payload, part in waiting.get(base, ()):
                if key.key in self._prompts or part.base_digest not in (None, digest):
                    continue
                prompt = context.head(part.shared).plus(part.ids)
                try:
                    expected = chains.Expected([key.key], key.tokens, key.digest)
                    chains.verify([payload], TokenDigest(prompt.joined()), expected)
                except PayloadError as error:
                    self._terminals[key.key] = error
                else:
                    self._terminals[key.key], self._prompts[key.key] = payload, prompt
                    bases.append((key.call, key.digest, prompt.plus(payload.ids)))
