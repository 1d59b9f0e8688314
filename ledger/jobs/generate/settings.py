"""What a `generate` job is asked to do."""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefix_ledger.engines.interface import Request, check_settings
from prefix_ledger.errors import UsageError

_LARGEST = 2**53
_MOST_SHARDS = 4096
_MOST_STOPS, _LONGEST_STOP = 64, 1024

SHAPING = ("top_p", "top_k", "min_p", "repetition_penalty", "stop", "json_schema")
"""The settings that go to an engine under these names, besides the temperature and the seed."""
_ALWAYS_RECORDED = ("max_tokens", "temperature", "seed")
_RECORDED_IF_GIVEN = (
    *SHAPING,
    "system",
    "template",
    "template_arguments",
    "keep_columns",
    "text_only",
    "output_format",
)
_TEXTS = ("stop", "json_schema", "system", "template", "template_arguments")


@dataclass(frozen=True)
class Job:
    prompts: Path
    out: Path
    model: str
    run: str | None = None
    store: str | None = None
    endpoint: str | None = None
    server: str | None = None
    shards: int = 1
    concurrency: int | None = None
    samples: int = 1
    max_tokens: int = 256
    temperature: float = 1.0
    seed: int = 0
    checkpoint_every: float = 5.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    json_schema: Mapping[str, Any] | None = None
    system: str | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    chat: bool | None = None
    prompt_field: str | None = None
    id_field: str | None = None
    ignore_fields: tuple[str, ...] = ()
    encoding: str | None = None
    skip_too_long: bool = False
    keep_columns: bool = False
    text_only: bool = False
    output_format: str = "plain"
    restart: bool = False
    server_wait: float = 600.0
    collect: bool = True
    template: str | None = None
    parquet: Path | None = None
    """Where the results go at the end, if OUT is Parquet. `out` is then the file of lines that the job works in."""

    def __post_init__(self) -> None:
        _check_range("--shards", self.shards, 1, _MOST_SHARDS)
        _check_range("--concurrency", 1 if self.concurrency is None else self.concurrency, 1, _LARGEST)
        _check_range("--samples", self.samples, 1, _LARGEST)
        _check_range("--server-wait", self.server_wait, 0, _LARGEST)
        check_sampling(self.sampling(), flag)
        if not self.checkpoint_every > 0:
            raise UsageError(f"--checkpoint-every must be more than 0 seconds, not {self.checkpoint_every}")
        if self.run is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", self.run):
            raise UsageError("--run takes 1 to 128 of A-Z a-z 0-9 . _ -, the first a letter or digit")
        if self.json_schema is not None and self.endpoint is None:
            raise UsageError("--json-schema needs a server: give --endpoint")
        if self.system and self.chat is False:
            raise UsageError("--system needs the chat template, so it does not go with --no-chat")
        if self.template is not None and self.prompt_field:
            raise UsageError("--template builds the prompt, so it does not go with --prompt-field")
        if self.output_format not in ("plain", "openai"):
            raise UsageError("--output-format must be plain or openai")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise UsageError("--encoding must name a text encoding, such as cp1252 or shift_jis") from None

    @property
    def shard_names(self) -> list[str]:
        return [f"shard-{number}" for number in range(self.shards)]

    @property
    def name_from_out(self) -> str:
        path = Path(os.path.realpath(self.parquet or self.out))
        words = "-".join(re.findall(r"[A-Za-z0-9_]+", path.stem))[:64].lstrip("_-") or "generate"
        return f"{words}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"

    def waiting_note(self, cause: str) -> str:
        return f"The server does not answer ({cause}). Waiting for it for up to {self.server_wait:g} s (--server-wait)"

    def sampling(self, own: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The settings of one call. A row's `own` win."""
        return {name: (own or {}).get(name, getattr(self, name)) for name in (*_ALWAYS_RECORDED, *SHAPING)}

    def fixed_settings(self, model_identity: str) -> dict[str, Any]:
        """All that decides a result's line, but for its prompt. It goes in the log, so a text is there as a digest."""
        settings = {"model": model_identity, **{name: getattr(self, name) for name in _ALWAYS_RECORDED}}
        settings["temperature"] = float(self.temperature)
        for name in _RECORDED_IF_GIVEN:
            if (value := getattr(self, name)) != getattr(Job, name, {}):
                settings[name] = digest_of(value) if name in _TEXTS else value
        return settings


def flag(setting: str) -> str:
    return "--chat-template-kwargs" if setting == "template_arguments" else f"--{setting.replace('_', '-')}"


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def describe_change(name: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    if name in _TEXTS:
        return f"{flag(name)} has changed"
    old, new = (settings.get(name, getattr(Job, name, None)) for settings in (before, now))
    return f"{flag(name)} was {old} and is {new}"


def check_sampling(settings: Mapping[str, Any], called: Callable[[str], str]) -> None:
    """`called` gives a setting's name as the user wrote it."""
    _check_range(called("max_tokens"), settings.get("max_tokens", 1), 1, _LARGEST)
    _check_range(called("seed"), settings.get("seed", 0), -_LARGEST, _LARGEST)
    _check_range(called("top_k"), settings.get("top_k", 0), -1, 2**31 - 1)
    try:
        sampling = {name: settings[name] for name in ("temperature", *SHAPING) if name in settings}
        check_settings(Request("", [], [], 1, **sampling))
    except UsageError as error:
        name = error.details["setting"]
        raise UsageError(error.message.replace(f"`{name}`", called(name)).rstrip(".")) from None
    stops = settings.get("stop", ())
    if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
        raise UsageError(f"{called('stop')} takes up to {_MOST_STOPS} texts of up to {_LONGEST_STOP:,} characters")


def _check_range(name: str, value: float, least: int, most: int) -> None:
    if not least <= value <= most:
        raise UsageError(f"{name} must be from {least:,} to {most:,}, not {value}")
