"""`prefix-ledger apply`, as a job in another language uses it."""

import json
import os
import subprocess

import pytest

from tests.support.commands import Commands
from tests.support.journals import assert_whole_log
from tests.support.processes import PROGRAM, run, run_cli, spawn_cli

c = Commands()


def lines(*commands):
    return "".join(json.dumps(command) + "\n" for command in commands)


def answers(result):
    assert "Traceback" not in result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_file_is_answered_in_order(cli, sql, tmp_path):
    file, other = tmp_path / "mes commandes é.jsonl", Commands("other")
    file.write_text(lines(c.start(), other.start(), *[c.join(), other.join()] * 300), "utf-16", newline="\r\n")
    result = cli("apply", file)
    assert (result.returncode, result.stderr) == (0, "")
    assert [answer["incarnation"] for answer in answers(result)[2:]] == [n // 2 for n in range(2, 602)]
    assert_whole_log(sql, 301)


def test_an_array_is_answered_like_its_lines(cli, sql):
    result = cli("apply", "-", input=json.dumps([c.start(), c.join(), {"op": "none"}, c.join()], indent=2))
    _, first, invalid, second = answers(result)
    assert (result.returncode, first["incarnation"], invalid["details"]["line"], second["incarnation"]) == (2, 1, 3, 2)
    assert_whole_log(sql, 3)


def test_a_refusal_exits_with_1_and_users_text_cannot_act_on_a_terminal(cli):
    result = cli("apply", "-", "--json", input=lines(c.start(), c.begin("é\u2028\u202e"), c.join()))
    assert result.returncode == 1 and result.stdout.isascii()
    assert [answer.get("details") for answer in answers(result)] == [None, {"rollout": "é\u2028\u202e"}, None]


@pytest.mark.parametrize("blocking", [True, False])
def test_it_answers_whenever_its_input_pauses(url, blocking):
    theirs, ours = os.pipe()
    os.set_blocking(theirs, blocking)
    with spawn_cli("apply", "-", "--url", url, stdin=theirs, stdout=subprocess.PIPE) as process:
        os.close(theirs)
        with open(ours, "wb", buffering=0) as pipe:
            join = lines(c.join()).encode()
            pipe.write(lines(c.start()).encode() + join[:9])
            assert json.loads(process.stdout.readline())["launch"] == 1
            for incarnation in (1, 2, 3):
                pipe.write(join[9:] + (join[:9] if incarnation < 3 else b""))
                assert json.loads(process.stdout.readline())["incarnation"] == incarnation
        assert process.wait(120) == 0


def test_a_bad_line_spoils_no_other_and_is_not_echoed(cli, sql, tmp_path):
    def admit(meta):
        return b'{"op": "admit", "run": "run", "launch": 1, "rollout": "r", "shard": "s0", "meta": {"a": %s}}' % meta

    bad = [
        *(b'{"op": "hush"', b"hush", b'["hush"]', b'"hush"', b"null", b'{"op": "hush"}', b'{"op": ["hush"]}', b"\0"),
        *(b'{"op": "join"} {"hush": 1}', b'{"op": "finish", "run": "run", "launch": "hush"}'),
        *map(admit, [b'"hush\xff"', b'"hush\\ud800"', b'"hush\\u0000"', b"NaN", b"-Infinity", b"1e999", b"9" * 5000]),
        *map(admit, [b"[" * 40 + b'"hush"' + b"]" * 40, b"[" * 1_000_000, b'"hush' + b"x" * 70_000 + b'"']),
    ]
    join = lines(c.join()).encode()
    with open(tmp_path / "file", "wb") as file:
        file.write(lines(c.start()).encode() + b"".join(line + b"\n" + join for line in bad))
        file.seek(2**28 + 1, os.SEEK_CUR)  # a hole, which reads as a line of NULs past the limit
        file.write(b"\n" + join)
    result = cli("apply", tmp_path / "file")
    invalid, joins = answers(result)[1::2], answers(result)[2::2]
    assert result.returncode == 2 and "hush" not in result.stdout + result.stderr
    assert [(each["code"], each["details"]["line"]) for each in invalid] == [("invalid", 2 * n + 2) for n in range(21)]
    assert "256 MiB" in invalid[-1]["message"]
    assert [answer["incarnation"] for answer in joins] == list(range(1, 22))
    assert_whole_log(sql, 22)


def test_it_stops_and_says_how_far_it_got_when_nobody_reads_the_answers(url, sql):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with spawn_cli("apply", "-", "--url", url, **pipes) as process:
        process.stdout.close()
        process.stdin.write(lines(c.start()))
        process.stdin.flush()
        assert process.wait(120) == 1
        assert (
            process.stderr.read() == "error: cannot write the answers (Broken pipe). Stopped after applying line 1.\n"
        )
    assert_whole_log(sql, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"), [("- >&-", "output is closed"), ("- <&-", "input is closed"), ("absent", "No such file")]
)
def test_a_stream_that_is_not_there_changes_nothing(url, sql, arguments, cause):
    result = run("sh", "-c", f'exec "$0" apply --url "$1" {arguments}', PROGRAM, url, input=lines(c.start()))
    assert (result.returncode, answers(result)) == (2, []) and cause in result.stderr
    assert sql.execute("SELECT FROM ledger.events").fetchall() == []


def test_a_database_that_cannot_be_reached_exits_with_3_and_shows_no_password(postgres_server, tcp_url):
    wrong = tcp_url.replace(postgres_server.password, "hush").replace("postgresql:", "postgresql+psycopg:")
    result = run_cli("apply", "-", "--url", wrong, input=lines(c.start()))
    assert (result.returncode, answers(result)) == (3, [])
    assert "authentication failed" in result.stderr and "hush" not in result.stderr
