"""Showing that a batch's ids and keys are all new, with one look-up for each range of them and not for each one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.lookups import by_index
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.postgres.write.messages import Statement

_FEW = 16


def _in_table(table: str, column: str) -> str:
    within = f"{column} BETWEEN w.least AND w.most ORDER BY {column} LIMIT 1"
    return f"(SELECT true FROM ledger_state.{table} WHERE run = %(run)s AND {within})"


# The ids of two flushes never interleave, and all keys of a range that a flush can have begin with one pack's name.
_ID_IN_A_FLUSH = """(
    SELECT first_id <= w.most FROM ledger_state.flushes
    WHERE run = %(run)s AND last_id >= w.least ORDER BY last_id LIMIT 1)"""
_PACK = by_index("pack", "split_part(w.least, '#', 1)")
_KEY_IN_A_FLUSH = f"(SELECT true FROM ledger_state.flushes WHERE run = %(run)s AND {_PACK} LIMIT 1)"
_ID_IS_USED = f"{_in_table('events', 'id')} OR {_ID_IN_A_FLUSH}"
_KEY_IS_USED = f"{_in_table('keys', 'key')} OR {_in_table('tombstones', 'key')} OR {_KEY_IN_A_FLUSH}"
_ONE, _MANY = "%({})s::text", "unnest(%({})s::text[])"


def _in_some_range(form: str, name: str, condition: str) -> str:
    least, most = form.format(f"least_{name}"), form.format(f"most_{name}")
    return f"EXISTS (SELECT FROM (SELECT {least} AS least, {most} AS most) AS w WHERE {condition})"


_ONE_RANGE_EACH, _ANY_RANGES = (
    f"SELECT {_in_some_range(form, 'id', _ID_IS_USED)}, {_in_some_range(form, 'key', _KEY_IS_USED)}"
    for form in (_ONE, _MANY)
)
# As text, members are in order only among those with as many digits. So there is a range for each number of digits.
_MEMBERS = " OR ".join(
    f"""(SELECT true FROM ledger_state.{table} WHERE run = %(run)s AND key BETWEEN w.least AND w.most
        AND octet_length(key) = octet_length(w.most) ORDER BY key LIMIT 1)"""
    for table in ("keys", "tombstones")
)
_OF_A_FLUSH = f"""
SELECT {_in_some_range(_ONE, "id", _ID_IS_USED)} OR {_in_some_range(_MANY, "key", _MEMBERS)} OR (
    SELECT first_member + cuts > %(first)s FROM ledger_state.flushes
    WHERE run = %(run)s AND pack = %(pack)s AND first_member <= %(last)s ORDER BY first_member DESC LIMIT 1)
"""


def screen_flush(run: int, flush: Flush) -> Statement:
    """Gives true if some id or key of the flush may have been used before."""
    first, last = flush.first_member, flush.first_member + len(flush) - 1
    starts = [first, *(10**digits for digits in range(len(str(first)), len(str(last))))]
    least, most = ([f"{flush.pack}#{n}" for n in each] for each in (starts, [*(n - 1 for n in starts[1:]), last]))
    ids = {"least_id": flush.id(0), "most_id": flush.id(len(flush) - 1)}
    keys = {"least_key": array_literal(least), "most_key": array_literal(most)}
    return _OF_A_FLUSH, {"run": run, "pack": flush.pack, "first": first, "last": last, **ids, **keys}


def screen(run: int, ids: Collection[str], keys: Collection[str]) -> Statement:
    """Gives whether some id, and whether some key, may have been used before. False is certain."""
    (least_id, most_id), (least_key, most_key) = _ranges(ids, "."), _ranges(keys, "#")
    bounds = {"least_id": least_id, "most_id": most_id, "least_key": least_key, "most_key": most_key}
    if len(least_id) <= 1 and len(least_key) <= 1:
        return _ONE_RANGE_EACH, {"run": run, **{name: each[0] if each else None for name, each in bounds.items()}}
    return _ANY_RANGES, {"run": run, **{name: array_literal(each) for name, each in bounds.items()}}


def _ranges(names: Collection[str], separator: str) -> tuple[list[str], list[str]]:
    """A client's ids count up after a dot, and a pack's keys after a `#`. Any other name is a range of its own."""
    if len(names) <= _FEW:
        return list(names), list(names)
    groups = _grouped(names, separator)
    return list(map(min, groups)), list(map(max, groups))


def _grouped(names: Collection[str], separator: str) -> Collection[Collection[str]]:
    """By what comes before the last separator. If the least and the greatest share that, all go together."""
    if (stem := min(names, default="").rpartition(separator)[0]) and max(names).startswith(stem + separator):
        return [names]
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        groups[name.rpartition(separator)[0] or name].append(name)
    return groups.values()
