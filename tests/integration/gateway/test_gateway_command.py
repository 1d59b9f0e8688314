"""The command's environment and life, and what the gateway says when it protects nothing."""

import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from prefix_ledger.gateway.environment import for_command
from tests.support.engines.stand_in_api import chat_body
from tests.support.engines.stand_in_vllm import CHAT
from tests.support.processes import spawn_cli, wait_until

ROOT = "http://127.0.0.1:9"


def test_each_variable_that_names_the_endpoint_leads_to_the_gateway(caplog):
    inherited = {
        "OPENAI_API_BASE": "http://127.0.0.1:8000/v1/",
        "HOSTED_VLLM_API_BASE": "http://localhost:8000",
        "VLLM_BASE_URL": "http://localhost:8000/v1",
        "JUDGE_BASE_URL": "http://localhost:8001/v1",
        "BROKEN_BASE_URL": "http://[",
    }
    ours = dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE", "VLLM_BASE_URL"], f"{ROOT}/v1")
    ours |= dict.fromkeys(["ANTHROPIC_BASE_URL", "HOSTED_VLLM_API_BASE"], ROOT)
    for token, key in [("", "none"), ("secret", "secret")]:
        keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], key)
        assert for_command(inherited, f"{ROOT}/v1", ["http://localhost:8000"], token) == inherited | ours | keys
    assert not caplog.text

    judge = {"ANTHROPIC_BASE_URL": "https://example.org", "ANTHROPIC_API_KEY": "own"}
    assert judge.items() <= for_command(judge, f"{ROOT}/v1", ["http://localhost:8000"], "secret").items()
    assert "ANTHROPIC_BASE_URL names another server" in caplog.text


@pytest.mark.parametrize("name", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"])
def test_a_key_of_anthropics_own_goes_only_to_anthropic(name):
    def given(endpoint):
        variables = for_command({name: "sk-ant-own"}, f"{ROOT}/v1", [endpoint], "")
        return variables["ANTHROPIC_BASE_URL"], variables[name]

    assert given("http://localhost:8000") == ("https://api.anthropic.com", "sk-ant-own")
    assert given("https://api.anthropic.com/v1") == (ROOT, "sk-ant-own")


COUNTS_SIGNALS = """
import os, signal, sys
if sys.argv[1] == "own":
    os.setpgid(0, 0)
wanted = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
signal.alarm(100)
print("ready", flush=True)
while True:
    print(signal.Signals(number := signal.sigwait(wanted)).name, flush=True)
    if number == signal.SIGUSR1:
        break
"""


@pytest.mark.slow
@pytest.mark.parametrize(("group", "by_name"), [("the gateway's", False), ("own", False), ("the gateway's", True)])
def test_the_command_gets_each_signal_once_however_it_is_sent(url, tmp_path, group, by_name):
    options = ["serve", "--run=job", f"--url={url}", f"--store={tmp_path}", "--model=synthetic"]
    with spawn_cli(*options, "--", sys.executable, "-c", COUNTS_SIGNALS, group, stdout=subprocess.PIPE) as gateway:
        assert gateway.stdout.readline() == "ready\n"
        wait_until(lambda: len(psutil.Process(gateway.pid).children()) == 3)
        if by_name:  # as `pkill -f` chooses them
            for each in [parent := psutil.Process(gateway.pid), *parent.children()]:
                if COUNTS_SIGNALS in each.cmdline():
                    each.terminate()
        else:
            os.killpg(gateway.pid, signal.SIGTERM)
        assert gateway.stdout.readline() == "SIGTERM\n"
        time.sleep(1)  # in which a second SIGTERM would come
        gateway.send_signal(signal.SIGUSR1)
        assert gateway.stdout.read() == "SIGUSR1\n"
        assert gateway.wait(60) == 0


def test_it_says_when_no_request_came_and_when_the_key_is_why_answers_go_unclaimed(wrapper):
    assert "No request came" in wrapper.launch().end(137)
    for key in ("first", "second"):
        wrapper.launch("--replay=all")
        wrapper.ask(CHAT, chat_body("q"), X_Api_Key=key)
        wrapper.ask(CHAT, chat_body(f"It is the {key} hour.", "Yes.", "Go on."))
        said = wrapper.end(137)
    assert "not given, because the same request now has another API key" in said
    assert "2 saved answers went unclaimed" in said
    assert "For 1, turn 2 of a conversation first differs at message 1" in said


def test_the_command_and_its_children_die_with_the_gateway(url, tmp_path):
    script = 'trap "" TERM; echo $ANTHROPIC_BASE_URL; sh -c "sleep 600" & setsid sleep 600 & echo; wait'
    options = ["serve", "--run=job", f"--url={url}", f"--store={tmp_path}", "--model=synthetic"]
    env = {"ANTHROPIC_BASE_URL": None}
    with spawn_cli(*options, "--", "sh", "-c", script, env=env, stdout=subprocess.PIPE) as gateway:
        assert gateway.stdout.readline().startswith("http://127.0.0.1:")
        gateway.stdout.readline()
        family = psutil.Process(gateway.pid).children(recursive=True)
        assert len(family) >= 4
        [watchdog] = [each for each in psutil.Process(gateway.pid).children() if "-P" in each.cmdline()]
        wait_until(lambda: ignores(watchdog, signal.SIGTERM))
        watchdog.terminate()
        gateway.kill()
        wait_until(lambda: all(is_dead(each) for each in family))


def ignores(process, number):
    mask = subprocess.check_output(["ps", "-o", "ignored=", "-p", str(process.pid)])
    return int(mask, 16) >> (number - 1) & 1


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_terminal_shows_progress(url, tmp_path):
    script = "import openai, time; openai.OpenAI().completions.create(model='m', prompt='a'); time.sleep(600)"
    options = ["serve", "--run=job", f"--url={url}", f"--store={tmp_path}", "--model=synthetic"]
    screen, terminal = pty.openpty()
    with open(screen) as lines, spawn_cli(*options, "--", sys.executable, "-c", script, stderr=terminal):
        os.close(terminal)
        assert "tokens were generated" in next(line for line in lines if "1 requests answered" in line)
