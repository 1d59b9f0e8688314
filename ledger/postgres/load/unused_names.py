"""Showing that a batch's ids and keys are all new, which is far cheaper than loading whatever may bear them."""

from __future__ import annotations

from collections.abc import Collection

from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.lookups import by_index
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.postgres.write.messages import Statement


def _exists(table: str, condition: str) -> str:
    return f"(SELECT true FROM ledger_state.{table} WHERE run = %(run)s AND {condition} LIMIT 1)"


def _id_is_used(least: str, most: str) -> str:
    """The ids of two flushes never interleave, so only the first that ends at or after `least` can have one."""
    in_a_flush = f"""(
    SELECT first_id <= {most} FROM ledger_state.flushes
    WHERE run = %(run)s AND last_id >= {least} ORDER BY last_id LIMIT 1)"""
    return f"{_exists('events', f'id BETWEEN {least} AND {most} ORDER BY id')} OR {in_a_flush}"


def _key_is_used(condition: str) -> str:
    return " OR ".join(_exists(table, condition) for table in ("keys", "tombstones"))


_OF_COMMANDS = f"""
SELECT EXISTS (SELECT FROM unnest(%(ids)s::text[]) AS w (name) WHERE {_id_is_used("w.name", "w.name")}),
    EXISTS (SELECT FROM unnest(%(keys)s::text[]) AS w (name)
        WHERE {_key_is_used(by_index("key", "w.name"))}
            OR {_exists("flushes", by_index("pack", "split_part(w.name, '#', 1)"))})
"""
# As text, members are in order only among those with as many digits. So there is a range for each number of digits.
_OF_A_FLUSH = f"""
SELECT {_id_is_used("%(first_id)s::text", "%(last_id)s::text")} OR EXISTS (
    SELECT FROM unnest(%(least)s::text[], %(most)s::text[]) AS w (least, most)
    WHERE {_key_is_used("key BETWEEN w.least AND w.most AND octet_length(key) = octet_length(w.most) ORDER BY key")}
) OR (
    SELECT first_member + cuts > %(first)s FROM ledger_state.flushes
    WHERE run = %(run)s AND pack = %(pack)s AND first_member <= %(last)s ORDER BY first_member DESC LIMIT 1)
"""


def screen(run: int, ids: Collection[str], keys: Collection[str]) -> Statement:
    """Gives whether some id, and whether some key, may have been used before. False is certain."""
    return _OF_COMMANDS, {"run": run, "ids": array_literal(sorted(ids)), "keys": array_literal(sorted(keys))}


def screen_flush(run: int, flush: Flush) -> Statement:
    """Gives true if some id or key of the flush may have been used before. They count up, so few look-ups tell."""
    first, last = flush.first_member, flush.first_member + len(flush) - 1
    starts = [first, *(10**digits for digits in range(len(str(first)), len(str(last))))]
    least, most = ([f"{flush.pack}#{n}" for n in each] for each in (starts, [*(n - 1 for n in starts[1:]), last]))
    ids = {"first_id": flush.id(0), "last_id": flush.id(len(flush) - 1)}
    keys = {"least": array_literal(least), "most": array_literal(most)}
    return _OF_A_FLUSH, {"run": run, "pack": flush.pack, "first": first, "last": last, **ids, **keys}
