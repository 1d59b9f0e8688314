"""The commands of docs/operations/post-mortem.md, on the incident that it stages."""

import json
import re
import shlex
import sys
from string import Template

from tests.support.operations import login, operate, tuples
from tests.support.processes import ROOT, run

PAGE = (ROOT / "docs/operations/post-mortem.md").read_text()


def page_steps(positions):
    """Each command's words, and the output that the page shows after it. Only the positions are not the page's own."""
    variables = {}
    for script, shown in re.findall(r"```sh\n(.*?)```(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL):
        variables |= dict(re.findall(r"\b([A-Z]+)=(\S+)", script))
        script = Template(script).substitute(variables | positions)
        for command in re.split(r"^prefix-ledger ", script, flags=re.MULTILINE)[1:]:
            yield shlex.split(command), shown


def stable(text):
    """The lines without times and positions, which differ from run to run."""
    varying = r"(?:\d+ +)?\S*\d:\d\d:\S+|^\d+ |(?:position|since|of|its) \d{3}\b"
    return {" ".join(re.sub(varying, "", line).split()) for line in text.splitlines()}


def test_from_hold_to_cause(url, tmp_path, monkeypatch):
    staged = run(sys.executable, ROOT / "examples/incident.py", tmp_path / "store", env={"PREFIX_LEDGER_URL": url})
    assert staged.returncode == 0, staged
    figures = "position, tokens_recovered, coalesce(tokens_reused, 0), tokens_lost"
    recoveries = tuples(url, f"SELECT {figures} FROM ledger.recoveries ORDER BY position")
    assert [row[2:] for row in recoveries] == [(4000, 0), (0, 0), (320, 640)]
    restore = recoveries[-1][0]
    auditor = login(url, "auditor")
    monkeypatch.chdir(tmp_path)

    said = []
    for words, shown in page_steps({"BEFORE": restore - 1, "RESTORE": restore}):
        result = operate(auditor if words[0] in ("export", "sql") else url, *words)
        assert result.returncode == 0, result
        assert stable(shown) <= stable(result.stdout)
        said.append(result.stdout)
    assert len(re.findall(r" abandoned +cut ", "".join(said))) == 7
    [fragments] = (text for text in said if text.startswith("shard "))
    assert [line.split()[0] for line in fragments.splitlines()] == ["shard", "w0", "w1"]

    samples = [json.loads(line) for line in (tmp_path / "step3.jsonl").read_text().splitlines()]
    assert [(row["rollout"][:5], row["token_ids"]) for row in samples] == [("step3", [7] * 200)] * 8

    drawn = re.search(r'type="application/json">(.*?)</script>', (tmp_path / "incident.html").read_text())[1]
    crashes = json.loads(drawn)["crashes"]
    assert [(c["position"], c["recovered"], c["reused"], c["lost"]) for c in crashes] == recoveries
    assert tuples(url, "SELECT run FROM ledger.archives") == [("incident",)]

    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert list(names["offered"].values()) == [800, 320]
