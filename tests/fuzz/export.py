"""The input is a list of edits to a sound export. Whatever reads the result may raise only the product's errors.

Changing bytes alone would rarely leave JSON, so most edits change one value. No store or database is contacted.
"""

import bz2
import gzip
import hashlib
import io
import json
import lzma
from contextlib import nullcontext, redirect_stdout, suppress
from datetime import UTC, datetime, timedelta

import typer

# The commands would import these too late for them to be instrumented.
import prefix_ledger.audit.history.moments
import prefix_ledger.audit.verify.verifier  # noqa: F401
from prefix_ledger.audit.admin.export_format import FileHistory, write_lines
from prefix_ledger.audit.history.source import PagedHistory, unobserved
from prefix_ledger.audit.report.page import summarise
from prefix_ledger.cli.commands.history.replay import replay
from prefix_ledger.cli.commands.history.verify import verify
from prefix_ledger.core.errors import LedgerError
from prefix_ledger.core.rules.decisions import submit
from prefix_ledger.core.state import RunState
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres.log import data_of
from tests.support.commands import Commands, digest, entry

_ABSENT = object()
_VALUES = [
    *(_ABSENT, None, True, False, 0, 1, 2, 3, -1, 2**53, 2**63, 10**400, 0.5, float("nan"), float("inf")),
    *("", "r", "q", "c", "s0", "s1", "k1", "k2", "t1", "env", "é\x1b\n\0", "sealed", "refused", "stale_launch"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "1970-01-01T00:00:00Z"),
    *("start", "restore", "finish", "join", "cut", "seal", "retire", "fragment", "commit", "condemn", "deleted"),
    *([], {}, [1], [None], [[]], [{}], ["k1", "k1"], ["s0", 1], {"r": "s1"}, {"key": 1}),
]
_COMPRESSIONS = [gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)]
_EDIT = 4  # bytes: its kind, a line, a place in it, and a value

LONGEST = 8 * _EDIT
SEEDS = [b"", *(bytes([kind, 5, 3, 7]) for kind in range(16))]


def _commands():
    c, again = Commands(), Commands(launch=2)
    state = {"key": "env", "digest": digest("env")}
    return [
        *(
            c.start(keep=1, meta={"a": 1}),
            c.join(),
            c.admit("r"),
            c.admit("q"),
            c.begin("r"),
            c.cut("r", "k1", bytes=4),
        ),
        *(c.prepare(label="a"), c.fragment(calls=[entry("r", 4)], state=state), c.commit(), c.pin(), c.hold()),
        *(c.cut("r", "k2", 4), c.restore(), again.join(), c.complete("r"), again.consume("r", attempt=2)),
        *(again.seal("r", "t1", 4, attempt=2, bytes=9), again.complete("r", attempt=2), again.prepare()),
        *(again.retire("r"), again.abort(2), again.supersede("q", attempt=2, reason="why")),
        *(again.reshard(["s0", "s1"], moves={"q": "s1"}), c.hold(held=False), c.condemn("k1", "k2", "stray")),
        *(c.deleted("k2"), again.finish(), c.pin(pinned=False), c.release()),
    ]


def _sound_lines():
    state, rows, file = RunState(), [], io.BytesIO()
    for command in map(validate, _commands()):
        answer, event = submit(state, command, {})
        names = (command["op"], answer.get("code"), command.get("rollout"), command.get("call"), None)
        at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=event.position)
        rows.append(
            (event.position, 1, event.launch, *names, at, "role", "host", 1, data_of(command), json.dumps(answer))
        )
    history = PagedHistory("run", len(rows), lambda after, until: rows[after:until], unobserved)
    history.uid = "00000000-0000-0000-0000-000000000000"
    write_lines(history, file)
    lines = [json.loads(line) for line in file.getvalue().splitlines()]
    for line in lines:
        del line["hash"]
        line.update(data=json.loads(line["data"]), answer=json.loads(line["answer"]))
    return json.dumps(lines)


SOUND = _sound_lines()


def _places(value):
    for name in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, name
        yield from _places(value[name])


def _edit(lines, kind, number, place, choice):
    number %= len(lines)
    line = lines[number]
    if kind == 0 and len(lines) > 1:
        del lines[number]
    elif kind == 1:
        lines.insert(place % len(lines), json.loads(json.dumps(line)))
    elif kind == 2:
        lines.insert(place % len(lines), lines.pop(number))
    elif (
        places := [(line, name) for name in line]
        if kind < 6
        else [*_places(line.get("data")), *_places(line.get("answer"))]
    ):
        holder, name = places[place % len(places)]
        if (value := _VALUES[choice % len(_VALUES)]) is _ABSENT:
            del holder[name]
        else:
            holder[name] = json.loads(json.dumps(value))
    if kind < 3:
        for position, each in enumerate(lines, 1):
            each.update(position=position, events=len(lines))
    elif kind == 3 and "op" in line:
        line["type"] = "refused" if line.get("code") else line["op"]


def _with_byte(data, high, low, byte):
    at = (high * 256 + low) % len(data)
    return data[:at] + bytes([byte]) + data[at + 1 :]


def hashed(bodies):
    running = b""
    for body in bodies:
        running = hashlib.sha256(running + body).hexdigest().encode()
        yield body + b',"hash":"%s"}\n' % running


def edited(script):
    edits = [(script[at] % 16, *script[at + 1 : at + _EDIT]) for at in range(0, len(script) - _EDIT + 1, _EDIT)]
    lines = json.loads(SOUND)
    for edit in edits:
        if edit[0] < 14:
            _edit(lines, *edit)
    for line in lines:
        line.update({name: json.dumps(line[name]) for name in ("data", "answer") if name in line})
    text = b"\n".join(json.dumps(line, separators=(",", ":")).encode()[:-1] for line in lines)
    for kind, *where in edits:
        if kind == 14:
            text = _with_byte(text, *where)
    data = b"".join(hashed(text.split(b"\n")))
    for kind, *where in edits[-1:]:
        if kind == 15:
            data = _with_byte(_COMPRESSIONS[where[0] % len(_COMPRESSIONS)](data), *where)
    return data


def check(script, folder):
    path = folder / "export"
    path.write_bytes(edited(script))
    readers = [
        lambda: verify(file=path),
        lambda: replay(file=path),
        lambda: replay(file=path, until=18),
        lambda: replay(file=path, since=9, rollout="r"),
        lambda: replay(file=path, since=17, as_json=True),
        lambda: json.dumps(summarise(FileHistory(path))),
    ]
    for read in readers:
        refusals = suppress(LedgerError, typer.Exit) if script else nullcontext()  # with no edit, all must succeed
        with redirect_stdout(io.StringIO()) as shown, refusals:
            read()
        assert shown.getvalue().replace("\n", "").isprintable()
