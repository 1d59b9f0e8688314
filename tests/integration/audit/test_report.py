"""The report, in real Chromium."""

import json

import pytest

from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.report.page import SAMPLED_ROLLOUTS, write_report
from prefix_ledger.core.errors import UsageError
from tests.support.commands import Commands, accepted, entry, refused
from tests.support.journals import journal_on
from tests.support.processes import run_cli
from tests.support.recorded_runs import crashed_run, exported
from tests.support.services.browser import chromium, opened

pytestmark = pytest.mark.peers

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!--<script> $data &amp; \u2028é"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def journal(url):
    with journal_on(url) as journal:
        yield journal


def drawn(url, path, rollouts=()):
    with open_history("run", url, None) as history:
        write_report(history, path, rollouts)
    return path


def cells(page, table):
    return [row.locator("td").all_text_contents() for row in page.locator(f"#{table} tbody tr").all()]


def tip_over(page, mark):
    mark.hover(force=True)
    return page.locator("#tip").text_content()


def test_a_crash_is_drawn_from_an_export(journal, url, browser, tmp_path):
    crashed_run(journal)
    path = tmp_path / "run.html"
    result = run_cli("report", "--file", exported(url, tmp_path / "run.jsonl.gz"), "-o", path, "--json")
    assert json.loads(result.stdout)["bytes"] == path.stat().st_size
    with opened(browser, path) as page:
        page.select_option("#axis", "position")
        assert {"s0", "launch 1", "launch 2"} <= set(page.locator("#timeline text").all_text_contents())
        assert cells(page, "crashes") == [["11", "launch 2, from checkpoint 1", "", "4", "4", "0", "6"]]
        [[cause, count, first, _]] = cells(page, "refusals")
        assert (cause.startswith("stale_launch (complete)"), count, first) == (True, "1", "13")
        assert [row[0] for row in cells(page, "steps") if row[4] == "abandoned"] == ["9", "10"]
        assert tip_over(page, page.locator("#timeline circle.checkpoint")).startswith("checkpoint 1 (first): committed")
        assert tip_over(page, page.locator("#lives rect.checkpoint").nth(1)).startswith("protected by checkpoint 1\n")
        assert tip_over(page, page.locator("#lives rect.collectable").first).startswith("collectable (sealed)")

        storage = page.locator("#storage rect.target").first
        assert tip_over(page, storage).startswith("40 B protected, 0 B collectable\nposition 8")
        box = storage.bounding_box()
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.99, box["y"] + 20)
        page.mouse.up()
        assert tip_over(page, storage).startswith("40 B protected, 140 B collectable\nposition 12")
        page.click("#reset")
        assert "position 8" in tip_over(page, storage)


def test_markup_in_names_stays_text(journal, url, browser, tmp_path):
    c = Commands()
    accepted(journal, c.start(), c.join(), c.admit(MARKUP), c.begin(MARKUP, call=MARKUP, restart=MARKUP))
    accepted(journal, c.cut(MARKUP, "<b>key", call=MARKUP), c.hold(MARKUP, reason=MARKUP))
    accepted(journal, *c.save(calls=[entry(MARKUP, 4, MARKUP)], label=MARKUP))
    refused(journal, "rollout_exists", c.admit(MARKUP))
    with opened(browser, drawn(url, tmp_path / "run.html")) as page:
        page.select_option("#axis", "position")
        assert page.locator("#rollout option").all_text_contents() == [MARKUP]
        assert cells(page, "steps")[1][6:] == [MARKUP, f"restarted, declining 0 tokens: {MARKUP}"]
        assert MARKUP in tip_over(page, page.locator("#timeline circle.checkpoint"))
        assert "<b>key" in tip_over(page, page.locator("#lives rect.call").first)
        assert "<img src=x" in cells(page, "refusals")[0][0]
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
        assert page.title() == "run · prefix-ledger"


def test_a_run_of_one_event_and_one_of_many_shards(journal, url, browser, tmp_path):
    c, shards = Commands(), [f"w{number}" for number in range(300)]
    accepted(journal, c.start(shards))
    with opened(browser, drawn(url, tmp_path / "run.html"), viewport={"width": 400, "height": 700}) as page:
        assert page.locator("#steps").text_content() == "No rollout was admitted."
    for step in (lambda name: c.admit(name, name), c.begin, lambda name: c.cut(name, name)):
        accepted(journal, *map(step, shards))
    with opened(browser, drawn(url, tmp_path / "run.html", ["w299"])) as page:
        names = page.locator("#rollout option").all_text_contents()
        assert (names[0], len(names)) == ("w299", SAMPLED_ROLLOUTS + 1)
        assert "--rollout NAME" in page.locator("#rollout-note").text_content()
        assert page.locator("#timeline text.name").count() <= 27
        assert page.locator("#storage-title").text_content() == "Keys in the store"


def test_a_wrong_rollout_or_file_costs_nothing(journal, url, tmp_path):
    crashed_run(journal)
    export = exported(url, tmp_path / "run.jsonl")
    with pytest.raises(UsageError, match="not an HTML page"):
        drawn(url, export)
    with pytest.raises(UsageError, match="nobody"):
        drawn(url, tmp_path / "run.html", ["nobody"])
    assert list(tmp_path.iterdir()) == [export]
