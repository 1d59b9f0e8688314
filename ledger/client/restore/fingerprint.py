"""What a launch says of its learning, in a form that the log may hold and that a later launch can compare."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from prefix_ledger.client.restore import own_code
from prefix_ledger.core.errors import UsageError

_MOST_PARTS = 200
_LONGEST_PATH = 60
_PARTS_NAMED = 10
_NAME_OF_A_SETTING = re.compile(r"[A-Za-z_][\w./-]{0,59}", re.ASCII)
_FEW_WORDS = re.compile(r"[a-z]{1,15}( [a-z0-9]{1,15}){1,2}")

Record = dict[str, Any]


@dataclass(frozen=True)
class Fingerprint:
    """`record` is for the log. A key may be a prompt, so the names of its parts stay in this process."""

    record: Record | None = None
    names: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def given(cls, value: object) -> Fingerprint:
        try:
            plain = json.loads(json.dumps(value, default=lambda each: each.tolist()))
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise UsageError("fingerprint must be made of JSON values") from None
        parts = dict(islice(_parts("", plain), _MOST_PARTS))
        return cls({"digest": _digest(plain), "values": _by_digest(parts)}, {_short(path): path for path in parts})

    @classmethod
    def of_the_code(cls) -> Fingerprint:
        return cls({"modules": own_code.module_digests()})

    @property
    def is_given(self) -> bool:
        return "digest" in (self.record or {})

    def change_from(self, earlier: Record | None) -> str | None:
        """In words, how this differs from what an earlier launch recorded."""
        now, earlier = self.record or {}, earlier or {}
        if self.is_given != ("digest" in earlier):
            return f"{'the last' if self.is_given else 'this'} launch has no fingerprint to compare"
        if not self.is_given:
            edited = self.edited_since(earlier)
            return f"the program's code has changed in {_listed(edited)}" if edited else None
        if earlier["digest"] == now["digest"]:
            return None
        # Format 2 recorded the parts under their names.
        old = earlier["values"] if "values" in earlier else _by_digest(earlier["parts"])
        found = list(self._differences(old, now["values"]))
        return f"the fingerprint has changed{': ' if found else ''}{_listed(found)}"

    def edited_since(self, earlier: Record | None) -> list[str]:
        """A restart may load modules that the first start did not. To use a new one, some other has to change."""
        old, new = ((each or {}).get("modules", {}) for each in (earlier, self.record))
        return sorted(name for name in old.keys() & new.keys() if old[name] != new[name])

    def _differences(self, earlier: Record, now: Record) -> Iterator[str]:
        for short, path in self.names.items():
            if path and (old := earlier.get(short)) != (new := now[short]):
                shown = all(isinstance(value, int | float) for value in (old, new))
                yield f"{path} was {old} and is {new}" if shown else f"{path} differs"


def _listed(items: Iterable[str]) -> str:
    listed = list(items)
    more = f", and {len(listed) - _PARTS_NAMED} more" if len(listed) > _PARTS_NAMED else ""
    return ", ".join(listed[:_PARTS_NAMED]) + more


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _short(value: object) -> str:
    return _digest(value)[:8]


def _by_digest(parts: Record) -> Record:
    return {_short(path): value for path, value in parts.items()}


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A table with any key that does not look like a setting's name is data, and is one part."""
    names = sorted(filter(_NAME_OF_A_SETTING.fullmatch, value)) if isinstance(value, dict) else []
    if not path and names and all(map(_FEW_WORDS.fullmatch, value.keys() - names)):
        names = sorted(value)
    if names and len(path) < _LONGEST_PATH and (not path or len(names) == len(value)):
        for name in names:
            yield from _parts(f"{path}.{name}" if path else name, value[name])
    else:
        is_number = isinstance(value, int | float) and abs(value) < 2**53 and math.isfinite(value)
        yield path[:_LONGEST_PATH], value if is_number else _short(value)
