"""The commands of docs/operations/post-mortem.md, on a real drill."""

import json
import re
import shlex
from string import Template

from tests.support.operations import login, operate, report, select, tuples
from tests.support.processes import ROOT

PAGE = (ROOT / "docs/operations/post-mortem.md").read_text()


def page_commands(variables):
    """Each command's words, with this drill's values in place of those that the page assigns."""
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    assert set(re.findall(r"\b([A-Z]+)=", script)) == set(variables)
    script = Template(re.sub(r"^[A-Z]+=.*\n", "", script, flags=re.MULTILINE)).substitute(variables)
    return [shlex.split(command) for command in re.split(r"^prefix-ledger ", script, flags=re.MULTILINE)[1:]]


def tokens_of(call):
    return call["tokens"] if call else 0


def test_from_hold_to_cause(url, cli, tmp_path, monkeypatch):
    drill = cli("drill", "--json", "--store", tmp_path / "store")
    assert drill.returncode == 0, drill
    run = json.loads(drill.stdout)["run"]
    recoveries = select(url, "SELECT * FROM ledger.recoveries WHERE run = %s ORDER BY tokens_lost", run)
    worst = [each for each in recoveries if each["type"] == "restore"][-1]
    restore = worst["position"]
    changed = report(url, "replay", run, "--since", restore - 1, "--until", restore)["changes"]["calls"]
    undone = [each["before"] for each in changed if tokens_of(each["before"]) > tokens_of(each["after"])]
    rollout = (undone or [each["after"] for each in changed if each["after"]])[0]["rollout"]
    variables = {
        "RUN": run,
        "BEFORE": restore - 1,
        "RESTORE": restore,
        "ROLLOUT": rollout,
        "CHECKPOINT": worst["checkpoint"],
    }
    [(events,)] = tuples(url, "SELECT position FROM ledger.runs WHERE run = %s", run)
    auditor = login(url, "auditor")
    monkeypatch.chdir(tmp_path)

    said = []
    for words in page_commands(variables):
        result = operate(auditor if words[0] in ("export", "sql") else url, *words)
        assert result.returncode == 0, result
        said.append(result.stdout)

    _, verified, _, _, _, before, changes, story, fragments, _, _ = said
    assert f"is sound: its {events + 1:,} events" in verified
    assert f"head: checkpoint {worst['checkpoint']}" in before
    assert "-> offered" in changes
    assert re.search(rf"^{restore} .* restore .* from checkpoint {worst['checkpoint']}", story, re.MULTILINE)
    assert not undone or re.search(r" abandoned +(cut|seal) ", story)
    assert sorted(line.split()[0] for line in fragments.splitlines()[1:]) == ["shard-0", "shard-1"]
    drawn = json.loads(
        re.search(r'type="application/json">(.*?)</script>', (tmp_path / "incident.html").read_text())[1]
    )
    assert {(crash["position"], crash["recovered"], crash["lost"]) for crash in drawn["crashes"]} == {
        (each["position"], each["tokens_recovered"], each["tokens_lost"]) for each in recoveries
    }
    assert tuples(url, "SELECT run, events FROM ledger.archives") == [(run, events + 2)]

    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert len(names["offered"]) == 2
    assert all(names["offered"].values())
