"""Whatever users put in names, labels, reasons and meta, no command lets it act on a terminal or forge a line."""

import json
from urllib.parse import quote

import pytest

from tests.support.commands import Commands, entry
from tests.support.operations import operate, send
from tests.support.recorded_runs import exported, rewrite

TEXT = "MARK\x1b[2J\x1b]0;title\x07\x9b31m\x85\x7f\x08\t\u202e\u2066\u2028\r\nFORGED\nFORGED"
NAME = "MARK\u202e\u2066\u200f\u2028FORGED"  # a name cannot have C0 or C1
META = {TEXT: [TEXT]}


def assert_inert(result):
    shown = result.stdout + result.stderr
    assert shown.replace("\n", "").isprintable(), ascii(shown)
    assert not any(line.lstrip().startswith("FORGED") for line in shown.split("\n")), shown
    assert "MARK" in shown, shown


def record(url, folder):
    """The store is a folder that is not there, so its name is in every complaint about it."""
    c, again = Commands(), Commands(launch=2)
    start = c.start(store=f"file://{quote(str(folder))}/{TEXT}", meta=META)
    send(url, start, c.join(), c.admit(NAME, meta=META, id=NAME), c.begin(NAME, call=NAME, restart=TEXT, meta=META))
    send(url, c.cut(NAME, NAME, call=NAME), *c.save(calls=[entry(NAME, 4, NAME)], label=NAME, meta=META))
    send(url, c.seal(NAME, f"{NAME}-t", 4, call=NAME, stop_reason=TEXT, meta=META), c.supersede(NAME, reason=TEXT))
    send(url, c.restore(), again.join(), c.condemn(f"{NAME}-t"), c.hold(NAME, reason=TEXT))


@pytest.fixture(scope="module")
def recorded(module_url, tmp_path_factory):
    """The run, and an imported copy whose writers are as hostile."""
    folder = tmp_path_factory.mktemp("recorded")
    record(module_url, folder)

    def disguise(lines):
        for line in lines:
            line.update(run="copy", uid="00000000-0000-0000-0000-000000000000", role=TEXT, host=TEXT)

    rewrite(exported(module_url, folder / "copy.jsonl"), disguise)
    assert operate(module_url, "import", folder / "copy.jsonl").returncode == 0
    return module_url


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize(
    "arguments",
    [
        ["runs"],
        ["status", "run"],
        ["status", "copy"],
        ["status", TEXT],
        ["checkpoints", "run"],
        ["events", "run"],
        ["why", "run", NAME],
        ["why", "run", NAME, "--rollout"],
        ["why", "copy", f"{NAME}-t"],
        ["why", "run", TEXT],
        ["replay", "run"],
        ["replay", "run", "--since", 2],
        ["replay", "run", "--rollout", NAME],
        ["verify", "run", "--store"],
        ["verify", "--file", TEXT],
        ["rollouts", "run"],
        ["rollouts", "run", "-o", TEXT],
        ["doctor"],
        ["unhold", "run", NAME],
        ["unhold", "run", "other"],
        ["hold", "run", NAME, "--reason", TEXT],
        ["sql", "SELECT * FROM events"],
        ["sql", "SELECT store, ARRAY[store], store::bytea AS raw FROM runs"],
        ["sql", "SELECT store::integer FROM runs"],
        ["sql", f'SELECT 1 AS "{TEXT}"'],
        ["generate", TEXT, "-o", "unwritten", "--model", "synthetic"],
        ["runs", TEXT],
        ["runs", f"--{TEXT}"],
    ],
    ids=lambda arguments: ascii(" ".join(map(str, arguments)))[1:40],
)
def test_a_command_shows_the_text_and_escapes_it(recorded, arguments, form):
    assert_inert(operate(recorded, *arguments, *form))


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize("command", ["export", "report"])
def test_so_is_the_name_of_a_file_written(recorded, tmp_path, command, form):
    result = operate(recorded, command, "run", "-o", tmp_path / TEXT, *form)
    assert result.returncode == 0
    assert_inert(result)


def test_so_are_the_collectors_problems_and_the_answers_of_apply(cli, url, tmp_path):
    record(url, tmp_path)
    c = Commands("ascii")
    commands = [c.start(), c.join(), *c.save(meta={"a": "MARK\x7f"}), c.restore(), Commands().restore(), c.join(**META)]
    assert_inert(cli("apply", "-", input="\n".join(map(json.dumps, commands))))
    assert_inert(cli("gc", "run"))
