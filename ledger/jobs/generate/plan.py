"""What the ledger records of a job: its settings, its prompts, and the order of its results in OUT."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from prefix_ledger import Run
from prefix_ledger.engines.servers import witness
from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.out_file import Receipt
from prefix_ledger.jobs.generate.settings import describe_change

MOST_BLOCKS = 1000  # they have to fit in a checkpoint's `meta`


class Block(NamedTuple):
    """Some samples of some prompts, prompt by prompt."""

    first_prompt: int
    end_prompt: int
    first_sample: int
    end_sample: int

    @property
    def width(self) -> int:
        return self.end_sample - self.first_sample


class Order:
    """A result's *place* is its line in OUT, counted from 0. A job grows by more blocks, so no place ever changes."""

    def __init__(self, blocks: Iterable[Iterable[int]] = ()) -> None:
        self.blocks = [Block(*block) for block in blocks]
        if len(self.blocks) > MOST_BLOCKS:
            raise UsageError(f"a job may grow, or have a gap in its results, about {MOST_BLOCKS:,} times at most")
        sizes = ((block.end_prompt - block.first_prompt) * block.width for block in self.blocks)
        self._starts = [0, *accumulate(sizes)]
        self.total = self._starts[-1]

    @classmethod
    def of(cls, results: Iterable[tuple[int, int]]) -> Order:
        """The order that begins with these (prompt, sample) pairs."""
        blocks: list[Block] = []
        for prompt, sample in results:
            last = blocks[-1] if blocks else None
            if last and (last.first_prompt, last.end_prompt, last.end_sample) == (prompt, prompt + 1, sample):
                blocks[-1] = last._replace(end_sample=sample + 1)
                continue
            if len(blocks) > 1 and blocks[-2][1:] == (blocks[-1].first_prompt, *blocks[-1][2:]):
                blocks[-2:] = [blocks[-2]._replace(end_prompt=blocks[-1].end_prompt)]
            blocks.append(Block(prompt, prompt + 1, sample, sample + 1))
            if len(blocks) > MOST_BLOCKS:
                break
        return cls(blocks)

    def grown(self, prompts: int, samples: int) -> Order:
        """With whatever it lacks of so many samples of so many prompts at its end."""
        edges = sorted({0, prompts, *(edge for block in self.blocks for edge in block[:2])})
        added: list[Block] = []
        for first, end in pairwise(edges):
            have = 0
            for low, high in sorted(
                block[2:] for block in self.blocks if block.first_prompt <= first < block.end_prompt
            ):
                if low < have:
                    raise UsageError("it has a result twice")
                if high > samples:
                    raise UsageError(f"it has more samples of a prompt than --samples {samples}")
                added += [Block(first, end, have, low)] * (low > have)
                have = high
            if have < samples:
                is_joined = bool(added) and added[-1][1:] == (first, have, samples)
                added.append(Block(added.pop().first_prompt if is_joined else first, end, have, samples))
        return Order([*self.blocks, *added])

    def at(self, place: int) -> tuple[int, int]:
        """The numbers of the prompt and the sample."""
        index = bisect_right(self._starts, place) - 1
        block = self.blocks[index]
        prompt, sample = divmod(place - self._starts[index], block.width)
        return block.first_prompt + prompt, block.first_sample + sample

    def rollout(self, place: int) -> str:
        return "p{}.s{}".format(*self.at(place))

    def place(self, rollout: str) -> int:
        prompt, sample = map(int, rollout.removeprefix("p").split(".s"))
        return next(
            start + (prompt - block.first_prompt) * block.width + sample - block.first_sample
            for start, block in zip(self._starts, self.blocks, strict=False)
            if block.first_prompt <= prompt < block.end_prompt and block.first_sample <= sample < block.end_sample
        )


@dataclass(frozen=True)
class Plan:
    """It is in the run's `meta` and, since a job can grow or start over, in each checkpoint's.

    `started` is the date for chat templates. A job without one was begun by the first release, and keeps its rules.
    So does one that `is_from_earlier_release` and has a date, with those of 0.2.0.
    `digests` are of what turns a prompt into tokens, and tokens into a line. Of them, a text needs only the tokenizer.
    """

    settings: Mapping[str, Any]
    started: datetime | None
    witness: str = ""  # of its server's weights
    prompts: int = 0
    prompts_sha256: str = ""
    samples: int = 0
    blocks: tuple[Block, ...] = ()
    digests: Mapping[str, str] = field(default_factory=dict)
    is_from_earlier_release: bool = False

    @property
    def order(self) -> Order:
        return Order(self.blocks)

    def as_meta(self, receipt: Receipt) -> dict[str, Any]:
        sizes = {"prompts": self.prompts, "prompts_sha256": self.prompts_sha256, "samples": self.samples}
        started = self.started and self.started.isoformat()
        own = {"settings": self.settings, "started": started, "blocks": [*map(list, self.blocks)]}
        rules = {
            "digests": self.digests,
            "witness": self.witness,
            "is_from_earlier_release": self.is_from_earlier_release,
        }
        return {"job": "generate", **own, **rules, **sizes, **receipt._asdict()}

    def grown(self, prompts: int, prompts_sha256: str, samples: int) -> Plan:
        blocks = tuple(self.order.grown(prompts, samples).blocks)
        return replace(self, prompts=prompts, prompts_sha256=prompts_sha256, samples=samples, blocks=blocks)

    def require_same_weights(self, run: str, now: str) -> None:
        _refuse(run, [] if witness.agree(self.witness, now) else ["the server has other weights under the same name"])

    def require_same_settings(self, run: str, settings: Mapping[str, Any], samples: int) -> None:
        names = [name for name in {**self.settings, **settings} if self.settings.get(name) != settings.get(name)]
        changes = [describe_change(name, self.settings, settings) for name in names]
        _refuse(run, changes + [f"--samples was {self.samples} and is {samples}"] * (samples < self.samples))

    def require_same_digests(self, run: str, digests: Mapping[str, str], *, had_chats: bool) -> None:
        changed = [name for name, digest in digests.items() if self.digests.get(name, digest) != digest]
        _refuse(run, [f"the model's {name} has changed" for name in changed if had_chats or name == "tokenizer"])

    def require_same_prompts(self, run: str, count: int, digest_of_known: str) -> None:
        if count < self.prompts:
            _refuse(run, [f"the prompts have changed (there were {self.prompts}, and are {count})"])
        if digest_of_known != self.prompts_sha256:
            _refuse(run, ["the prompts have changed (in their text, ids or order, or in how they are read)"])


def _refuse(run: str, changes: list[str]) -> None:
    if changes:
        raise UsageError(
            f"run {run} cannot continue: {'; '.join(changes)}. Nothing was changed. Run it as it was started, "
            "discard it with --restart if it is unfinished, or start a new job with another -o and --run"
        )


def saved_by(run: Run) -> tuple[Plan, Receipt]:
    """As of the last checkpoint, which may have been released, or else as of the start."""
    if run.meta is None or run.meta.get("job") != "generate":
        raise UsageError(f"run {run.name} exists, and `generate` did not start it. Choose another --run")
    checkpoint = run.last_committed()
    meta = {**run.meta, **((checkpoint and checkpoint.meta) or {})}
    plan = Plan(
        meta.get("settings") or {name: meta[name] for name in ("model", "max_tokens", "temperature", "seed")},
        datetime.fromisoformat(meta["started"]) if meta.get("started") else None,
        meta.get("witness", ""),
        meta["prompts"],
        meta["prompts_sha256"],
        meta["samples"],
        tuple(Block(*block) for block in meta.get("blocks", [(0, meta["prompts"], 0, meta["samples"])])),
        meta.get("digests", {}),
        meta.get("is_from_earlier_release", True),
    )
    return plan, Receipt(**{name: meta[name] for name in Receipt._fields if name in meta})
