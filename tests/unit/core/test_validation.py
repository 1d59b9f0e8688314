"""Every limit of the protocol, at the limit and one past it."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefix_ledger.core.commands import SHAPES
from prefix_ledger.core.errors import Invalid
from prefix_ledger.core.fields import is_key
from prefix_ledger.core.validation import has_shape, parse_line, validate
from tests.support.commands import Commands, digest, entry

c = Commands()
MILLION = 1_000_000
ONE_OF_EACH = [
    *(build() for build in (c.start, c.restore, c.finish, c.join, c.prepare, c.fragment, c.commit, c.abort)),
    *(build() for build in (c.pin, c.release, c.condemn, c.deleted, c.hold, c.end_redo)),
    *(build("r") for build in (c.reshard, c.admit, c.supersede, c.complete, c.retire, c.begin, c.consume)),
    c.withdraw("r"),
    *(build("r", "k") for build in (c.cut, c.seal)),
]


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 0


IDENTIFIERS = ["a", "0._-Z", "a" * 128], ["", "a" * 129, "-a", ".a", "_a", "a b", "a\n", "é", "a/b", 1]
NAMES = (
    ["a", " ", "é" * 128, "😀" * 64],
    ["", "a" * 257, "é" * 128 + "a", "a\n", "\0", "\x7f", "\x85", "\ud800", 1, b"a"],
)
KEYS = (
    ["a", "a/b.c/d#1", "a.", "é" * 256],
    ["", "é" * 256 + "a", "/a", "a/", "a//b", ".a", "a/../b", "a/.b", "a\\b", "a\tb", "a\n", "\ud800"],
)
TEXTS = ["", "a\nb", "é" * 2048], ["é" * 2048 + "a", "\0", "\ud800", 1.5, []]
NUMBERS = [0, 2**53], [-1, 2**53 + 1, 10**5000, 1.0, True, "1", float("nan")]
POSITIVES = [1, 2**53], [0, *NUMBERS[1]]
DIGESTS = ["0" * 64, "f" * 64], ["f" * 63, "f" * 65, "F" * 64, "g" * 64, "f" * 64 + "\n", 0]
FLAGS = [True, False], [0, 1, "true"]
METAS = (
    [{}, nested(32), {"a": "é" * 32764}, {"a": [None, True, -1.5, 10**4000 - 1, "\n"]}],
    [
        *([], "{}", nested(33), {"a": "é" * 32764 + "a"}, {"a": "\0"}, {"\0": 1}, {"a": ["\udc00"]}, {1: 1}),
        *({"a": value} for value in (float("nan"), float("inf"), b"", {1}, -(10**4000))),
    ],
)
SHARDS = [["a"], [f"s{n}" for n in range(4096)]], [[], [f"s{n}" for n in range(4097)], ["a", "a"], ["-"], "a"]
STORES = (
    [
        "file:///a:b/c@d",
        "/home/me@corp/store",
        "s3://b/keys?endpoint=http://h:9000",
        "x://b?auth",
        "x://" + "?key" * 1000,
    ],
    [
        *(
            "s3://id:hush@b",
            "s3://id:hu/sh@b",
            "s3://:hush@b",
            "s3://hush@b",
            "s3://id:12/hush@b",
            "file://id:hush@h/p",
        ),
        *("s3://b?aws_secret_access_key=hush", "x://b?a=1&Token=hush", "x://b;AccountKey=hush", "x://b#auth=hush"),
        *(f"x://b/p?{name}=hush" for name in ("sig", "api_key", "pwd")),
    ],
)
LIMITS = [
    (c.start(), "run", IDENTIFIERS),
    (c.join(), "shard", IDENTIFIERS),
    *((c.begin("r"), field, NAMES) for field in ("rollout", "call", "id")),
    (c.prepare(), "label", NAMES),
    (c.restore(), "label", NAMES),
    (c.hold(), "name", NAMES),
    (c.cut("r", "k"), "key", KEYS),
    (c.condemn(), "keys", [[[key] for key in keys] for keys in KEYS]),
    (c.fragment(), "state", [[{"key": key, "digest": digest(0)} for key in keys] for keys in KEYS]),
    *((command, "reason", TEXTS) for command in (c.hold(), c.supersede("r"))),
    (c.start(), "store", TEXTS),
    (c.start(), "store", STORES),
    (c.begin("r"), "restart", TEXTS),
    (c.seal("r", "k"), "stop_reason", ([*TEXTS[0], 0, 2**53], [*TEXTS[1], -1, 2**53 + 1, True])),
    *(
        (c.cut("r", "k"), name, NUMBERS)
        for name in ("launch", "attempt", "incarnation", "offset", "weight_version", "bytes")
    ),
    *((c.seal("r", "k"), field, NUMBERS) for field in ("tokens", "prefix_tokens")),
    (c.seal("r", "k", tokens=10), "reasoning_tokens", ([0, 10], [11, -1])),
    (c.begin("r"), "prompt_tokens", NUMBERS),
    (c.commit(), "checkpoint", NUMBERS),
    (c.cut("r", "k"), "tokens", POSITIVES),
    (c.begin("r"), "max_tokens", POSITIVES),
    (c.start(), "keep", POSITIVES),
    (c.begin("r"), "admission", DIGESTS),
    *((c.seal("r", "k"), field, DIGESTS) for field in ("digest", "prefix_digest")),
    (c.supersede("r"), "carry", FLAGS),
    (c.pin(), "pinned", FLAGS),
    (c.hold(), "held", FLAGS),
    (c.start(), "redo", ([True], FLAGS[1])),
    (c.restore(), "forward", ([True], FLAGS[1])),
    (c.restore(), "meta", METAS),
    (c.retire("r"), "batch", NUMBERS),
    (c.admit("r"), "meta", METAS),
    *((command, "evidence", METAS) for command in (c.retire("r"), c.prepare(), c.end_redo())),
    (c.fragment(), "report", METAS),
    *((command, "shards", SHARDS) for command in (c.start(), c.reshard("a"))),
    (c.retire("r"), "outcome", (["trained", "dropped"], ["lost", ""])),
    (c.seal("r", "k"), "finish_reason", (["stop", "length", "tool_calls", "content_filter", "unknown"], ["abort"])),
    (c.complete("r"), "calls", ([[], ["a", "b"]], [["a", "a"], [""], "a"])),
    (c.deleted(), "keys", ([[]], [["a", "a"]])),
    (c.reshard("a"), "moves", ([{}, {"r": "a"}], [{"": "a"}, {"r": "-"}, {"r": None}, []])),
    (
        c.fragment(),
        "calls",
        ([[entry("a"), entry("a", call="d")]], [[entry("a"), entry("a", 4)], [{**entry("a"), "x": 1}]]),
    ),
]


@pytest.mark.parametrize(("command", "field", "values"), LIMITS, ids=[f"{each[0]['op']}.{each[1]}" for each in LIMITS])
def test_limits(command, field, values):
    allowed, forbidden = values
    for value in allowed:
        assert validate({**command, field: value})[field] == value
    for value in forbidden:
        with pytest.raises(Invalid, match=rf"^{command['op']}: {field}\S* (must|is not a field)") as raised:
            validate({**command, field: value})
        assert "hush" not in repr(raised.value)


@pytest.mark.parametrize(
    ("command", "field"), [(c.condemn(), "keys"), (c.complete("r"), "calls"), (c.reshard("a"), "moves")]
)
def test_a_list_has_at_most_a_million_items(command, field):
    def with_items(count):
        names = map(str, range(count))
        return {**command, field: dict.fromkeys(names, "a") if field == "moves" else list(names)}

    if field == "keys":
        assert len(validate(with_items(MILLION))[field]) == MILLION
    with pytest.raises(Invalid, match=f"{field} must have at most 1,000,000 items"):
        validate(with_items(MILLION + 1))


@pytest.mark.parametrize("command", ONE_OF_EACH, ids=lambda command: command["op"])
def test_required_optional_and_unknown_fields(command):
    optional = SHAPES[command["op"]].__optional_keys__ - {"keep"} - command.keys()
    assert validate({**command, **dict.fromkeys(optional)}) == validate(command)
    for field in command:
        with pytest.raises(Invalid, match=field):
            validate({name: value for name, value in command.items() if name != field})
    with pytest.raises(Invalid, match=r"\\x1b\[2J is not a field"):
        validate({**command, "\x1b[2J": None})


def test_every_command_is_tried():
    assert {command["op"] for command in ONE_OF_EACH} == SHAPES.keys()


def test_a_restore_names_one_thing_at_most():
    assert validate(c.restore(label="a", from_scratch=False, checkpoint=None)) == c.restore(label="a")
    for two in ({"label": "a", "checkpoint": 0}, {"label": "a", "from_scratch": True}):
        with pytest.raises(Invalid, match="at most one"):
            validate(c.restore(**two))


def test_a_false_flag_is_as_absent_and_going_forward_is_not_from_scratch():
    assert validate(c.start(redo=False)) == validate(c.start())
    assert validate(c.restore(forward=False, from_scratch=True)) == c.restore(from_scratch=True)
    with pytest.raises(Invalid, match="forward cannot go with from_scratch"):
        validate(c.restore(forward=True, from_scratch=True))


def test_a_recorded_command_is_read_though_it_would_be_refused_today():
    assert has_shape(c.start(store="x://b/p?sig=hush"))
    assert not has_shape(c.start(store=1))


def test_a_store_knows_a_key_as_the_protocol_does():
    assert [key for key in KEYS[0] + KEYS[1] if is_key(key)] == KEYS[0]


def test_a_checked_command_shares_nothing_with_what_was_sent():
    sent = c.complete("r", meta={"scores": [1]})
    checked = validate(sent)
    sent["calls"].clear()
    sent["meta"]["scores"].clear()
    assert checked == c.complete("r", meta={"scores": [1]})


def test_a_rollout_cannot_be_moved_twice():
    with pytest.raises(Invalid, match="twice"):
        parse_line(b'{"op": "reshard", "moves": {"r": "a", "r": "b"}}')


def test_a_line_of_countless_values_is_refused_without_being_built():
    line = b'{"op": "condemn", "keys": [' + b"[]," * 5 * MILLION + b"[]]}"
    tracemalloc.start()
    try:
        with pytest.raises(Invalid, match="1,000,000 items"):
            parse_line(line)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(line)
    finally:
        tracemalloc.stop()


def test_punctuation_within_text_is_not_counted_as_values():
    command = c.condemn(*(f'{n}"' + "[," * 250 for n in range(20_000)))
    assert parse_line(json.dumps(command).encode()) == command


ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=[]))
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3),
    max_leaves=5,
)


@given(st.sampled_from(ONE_OF_EACH), st.data())
def test_any_value_in_any_field_gives_something_storable(command, data):
    field = data.draw(st.sampled_from(sorted(SHAPES[command["op"]].__annotations__)))
    try:
        outcome = validate({**command, field: data.draw(ANYTHING)})
    except Invalid as invalid:
        outcome = [invalid.message, invalid.details]
    assert json.loads(json.dumps(outcome, ensure_ascii=False, allow_nan=False).encode()) == outcome


@pytest.mark.parametrize(("field", "limit"), [("rollout", 256), ("id", 256), ("key", 512)])
@pytest.mark.parametrize("character", ["a", "é", "😀"])
def test_a_limit_counts_bytes_however_wide_the_characters(field, limit, character):
    longest = character * (limit // len(character.encode()))
    assert validate({**c.cut("r", "k"), field: longest})[field] == longest
    with pytest.raises(Invalid, match=f"{field} must be at most {limit} bytes"):
        validate({**c.cut("r", "k"), field: longest + character})
