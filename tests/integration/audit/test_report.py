"""The report, in real Chromium."""

import json
import re
from itertools import pairwise

import pytest

from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.report.page import write_report
from prefix_ledger.core.commands import STAND_IN
from prefix_ledger.core.errors import UsageError
from tests.support.commands import Commands, accepted, entry, refused
from tests.support.journals import journal_on
from tests.support.processes import run_cli
from tests.support.recorded_runs import crashed_run, exported, tamper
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


def tips_by_keyboard(page, chart):
    """Everything that the chart has to say."""
    page.focus(f"#{chart}")
    page.keyboard.press("Home")
    tips = []
    while (tip := page.locator("#tip").text_content()) not in tips[-1:]:
        tips.append(tip)
        page.keyboard.press("ArrowRight")
    return tips


def test_a_crash_is_drawn_from_an_export(journal, url, browser, tmp_path):
    crashed_run(journal)
    path = tmp_path / "run.html"
    result = run_cli("report", "--file", exported(url, tmp_path / "run.jsonl.gz"), "-o", path, "--json")
    assert json.loads(result.stdout)["bytes"] == path.stat().st_size
    with opened(browser, path) as page:
        page.select_option("#axis", "position")
        assert {"s0", "launch 1", "launch 2"} <= set(page.locator("#timeline text").all_text_contents())
        [[saved, _, died]] = cells(page, "crashes")
        assert saved.startswith("Lost 6 saved tokens, and kept 4.Of 10 tokens: 6 lost to the rollback; 4 reused. The")
        assert "from an export that ends at" in page.text_content("#made")
        assert page.text_content("#safe").endswith("going to checkpoint 1 would lose 6 saved tokens.")
        assert re.fullmatch(
            r"The whole job restarted at .* UTC.Launch 2 rolled back to checkpoint 1, and recorded no reason. .* 11.",
            died,
        )
        [[cause, count, first, _]] = cells(page, "refusals")
        assert (cause.startswith("stale_launch (complete)"), count, first) == (True, "1", "13")
        assert [row[0] for row in cells(page, "steps") if row[4] == "abandoned"] == ["9", "10"]
        assert tip_over(page, page.locator("#timeline .dot")).startswith("checkpoint 1 (first): committed")
        assert tip_over(page, page.locator("#lives rect.checkpoint").nth(1)).startswith("protected by checkpoint 1\n")
        assert tip_over(page, page.locator("#lives rect.collectable").first).startswith("collectable (sealed)")
        left = "the store held 240 B: 140 B protected, 0 B collectable, 100 B condemned. The last delete was at"
        assert left in page.locator("#storage-note").text_content()

        whole = tips_by_keyboard(page, "storage")
        box = page.locator("#storage svg").bounding_box()
        page.mouse.move(box["x"] + box["width"] * 0.7, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.99, box["y"] + 20)
        page.mouse.up()
        assert tips_by_keyboard(page, "storage")[0].startswith("40 B protected, 140 B collectable, 0 B condemned\n")
        page.click("#run-zoom [aria-label='Show all']")
        assert tips_by_keyboard(page, "storage") == whole


def busy_night(journal):
    """Shard w1 dies while checkpoint 1 is open, 60 quick ones follow, and 4 of 5 condemned keys are never deleted."""
    c, names = Commands(), ["r10", "r2", "r1"]
    accepted(journal, c.start(["w0", "w1"], redo=True), c.join("w0"), c.join("w1"))
    accepted(journal, *(each for name in names for each in (c.admit(name, "w1"), c.begin(name))))
    accepted(journal, *(c.cut("r2", f"k{number}", 4 * number, bytes=1024) for number in range(5)))
    accepted(journal, c.cut("r10", "idle", tokens=7), c.prepare(), c.fragment(1, "w0"), c.join("w1"))
    accepted(journal, c.consume("r2", attempt=2), c.seal("r2", "row", 20, 20, attempt=2), c.complete("r2", attempt=2))
    accepted(journal, c.fragment(1, "w1", incarnation=2), c.commit(1))
    for number in range(2, 62):
        accepted(
            journal, c.prepare(), c.fragment(number, "w1", incarnation=2), c.fragment(number, "w0"), c.commit(number)
        )
    accepted(journal, c.condemn(*(f"k{number}" for number in range(5))), c.deleted("k0"), c.prepare())
    accepted(journal, c.restore(forward=True), Commands(launch=2).retire("r2"))


def test_what_someone_on_call_asks(journal, url, sql, browser, tmp_path):
    busy_night(journal)
    slow = "'2026-01-01Z'::timestamptz + (position + CASE WHEN position > 17 THEN 90 ELSE 0 END) * interval '1 s'"
    tamper(sql, f"UPDATE ledger_state.events SET at = {slow}")
    with opened(browser, drawn(url, tmp_path / "run.html")) as page:
        rejoin, restore = cells(page, "crashes")
        assert rejoin[0].endswith("Of 27 tokens: 20 reused; 7 kept, but not used before the next restart.")
        assert rejoin[2].startswith("Shard w1 restarted at 2026-01-01 00:01:48 UTC")
        assert restore[0].startswith("Kept every saved token: 27.Of 27 tokens: 20 reused; 7 kept, but not used yet.")
        assert "went forward from checkpoint 61" in restore[2]
        assert "4 KiB condemned" in page.locator("#storage-note").text_content()
        assert page.locator("#checkpoints-note").text_content() == (
            "The slowest was checkpoint 1, open for 97 s. It waited for w1, for 96 s, then 1 s for the commit."
        )
        assert cells(page, "checkpoints")[0][-1] == "w0 and w1, which never contributed"
        assert page.locator("#timeline rect.open").first.bounding_box()["width"] > 200
        assert cells(page, "list") == [
            ["r1", "w1", "under way", "0", "0", "2"],
            ["r2", "w1", "trained", "20", "1", "1"],
            ["r10", "w1", "under way", "7", "1", "2"],
        ]
        assert [row[-1] for row in cells(page, "steps") if row[5] == "complete"] == ["1 call"]
        assert any(tip.startswith("Shard w1 restarted") for tip in tips_by_keyboard(page, "lives"))

        first_bar = page.locator("#lives rect.call").first
        before = first_bar.bounding_box()["width"]
        page.click("#lives-zoom [aria-label='Zoom in']")
        assert float(first_bar.get_attribute("width")) > 1.5 * before


def test_zooming_parts_checkpoints_and_counts_each_key_once(journal, url, browser, tmp_path):
    def deleted():
        return re.findall(r"collector: (\d+)", "\n".join(tips_by_keyboard(page, "timeline")))

    busy_night(journal)
    with opened(browser, drawn(url, tmp_path / "run.html"), viewport={"width": 700, "height": 900}) as page:
        page.select_option("#axis", "position")
        assert tip_over(page, page.locator("#timeline .dot").last).startswith("61 checkpoints, 1–61. Zoom in")  # noqa: RUF001
        assert deleted() == ["1"]
        page.keyboard.type("++++" + "]" * 32)
        assert deleted() == ["1"]
        dots = page.locator("#timeline .dot").all()[-3:]
        assert [tip_over(page, dot).partition(":")[0] for dot in dots] == [f"checkpoint {n}" for n in (59, 60, 61)]


def test_on_a_phone(journal, url, browser, tmp_path):
    busy_night(journal)
    phone = {"viewport": {"width": 375, "height": 740}, "has_touch": True, "is_mobile": True}
    with opened(browser, drawn(url, tmp_path / "run.html"), **phone) as page:
        too_wide = "[document.documentElement, ...document.querySelectorAll('.scroll')]"
        assert page.evaluate(f"{too_wide}.filter(each => each.scrollWidth > each.clientWidth).length") == 0
        assert page.locator("#steps td.prose").first.bounding_box()["width"] > 300
        page.select_option("#axis", "position")
        page.locator("#timeline circle.crash").tap(force=True)
        tip = page.locator("#tip")
        assert tip.text_content().startswith("Shard w1 restarted")
        assert 0 <= tip.bounding_box()["x"] <= 375 - tip.bounding_box()["width"]
        whole = tips_by_keyboard(page, "timeline")
        page.tap("#run-zoom [aria-label='Zoom in']")
        assert tips_by_keyboard(page, "timeline") != whole


def test_markup_in_names_stays_text(journal, url, browser, tmp_path):
    c = Commands()
    accepted(journal, c.start(), c.join(), c.admit(MARKUP), c.begin(MARKUP, call=MARKUP, restart=MARKUP))
    accepted(journal, c.cut(MARKUP, "<b>key", call=MARKUP), c.hold(MARKUP, reason=MARKUP))
    accepted(journal, *c.save(calls=[entry(MARKUP, 4, MARKUP)], label=MARKUP))
    refused(journal, "rollout_exists", c.admit(MARKUP))
    with opened(browser, drawn(url, tmp_path / "run.html")) as page:
        page.select_option("#axis", "position")
        assert (cells(page, "list")[0][0], page.text_content("#rollout")) == (MARKUP, f"Rollout {MARKUP}")
        assert f"The hold “{MARKUP}” stops the collector" in page.text_content("#storage-note")
        assert cells(page, "steps")[1][6:] == [MARKUP, f"restarted, declining 0 tokens: {MARKUP}"]
        assert MARKUP in tip_over(page, page.locator("#timeline .dot"))
        assert "<b>key" in tip_over(page, page.locator("#lives rect.call").first)
        assert "<img src=x" in cells(page, "refusals")[0][0]
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
        assert page.title() == "run · prefix-ledger"


def test_a_run_of_one_event_and_one_of_many_shards(journal, url, browser, tmp_path):
    c, shards = Commands(), [f"w{number}" for number in range(300)]
    accepted(journal, c.start(shards))
    with opened(browser, drawn(url, tmp_path / "run.html"), viewport={"width": 400, "height": 700}) as page:
        assert (page.text_content("#list"), page.is_visible("#detail")) == ("No rollout was admitted.", False)
    for step in (lambda name: c.admit(name, name), c.begin, lambda name: c.cut(name, name)):
        accepted(journal, *map(step, shards))
    with opened(browser, drawn(url, tmp_path / "run.html", ["w299"])) as page:
        assert page.text_content("#rollout") == "Rollout w299"
        assert page.locator("#timeline text.name").count() <= 27
        assert page.locator("#storage-title").text_content() == "Keys in the store"


def test_every_rollout_is_listed_searched_and_sorted(journal, url, browser, tmp_path, monkeypatch):
    c, names = Commands(), [f"r{number}" for number in range(600)]
    accepted(journal, c.start(), c.join(), *map(c.admit, names), *(c.begin(name, max_tokens=600) for name in names))
    accepted(journal, *(c.cut(name, name, tokens=number + 1) for number, name in enumerate(names)))
    accepted(journal, c.retire("r7", outcome="dropped"), c.withdraw("r8"))
    with opened(browser, drawn(url, tmp_path / "run.html")) as page:
        listed = page.locator("#list button")
        assert (listed.all_text_contents(), page.text_content("#list-note")) == (names[:100], "Showing 100 of 600.")
        while page.is_visible("#more"):
            page.click("#more")
        assert listed.all_text_contents() == names
        page.select_option("#order", "-tokens")
        assert listed.all_text_contents()[:2] == ["r599", "r598"]
        page.fill("#search", "DROPPED")
        assert cells(page, "list") == [["r7", "s0", "dropped", "8", "1", "0"]]
        for number in (0, 399, 599):
            page.fill("#search", f"r{number}")
            listed.press("Enter")
            page.locator("#steps").get_by_text(f"tokens 0 to {number + 1},").wait_for()
            assert [row[5] for row in cells(page, "steps")] == ["admit", "begin", "cut"]

    monkeypatch.setattr("prefix_ledger.audit.report.page._DETAILED_EVENTS", 300)
    with opened(browser, drawn(url, tmp_path / "run.html")) as page:
        page.locator("#list button").first.click()
        assert "--rollout NAME" in page.text_content("#steps")


def test_a_long_rollout_keeps_its_crash_and_a_restart_is_explained(journal, url, browser, tmp_path):
    c, two, three = (Commands(launch=launch) for launch in (1, 2, 3))
    accepted(journal, c.start(redo=True), c.join(), c.admit("r"), c.begin("r", max_tokens=9999), c.cut("r", "k"))
    accepted(journal, c.restore(forward=True), two.join(), two.consume("r", attempt=2))
    accepted(journal, *(two.cut("r", f"k{number}", 4 * number, attempt=2) for number in range(1, 400)))
    accepted(journal, two.end_redo(reason="the weights differ", evidence={"drift": 0.75}))
    with opened(browser, drawn(url, tmp_path / "run.html")) as page:
        steps = cells(page, "steps")
        assert [row[5] for row in steps] == ["admit", "begin", "cut", "restore", "consume", "cut"]
        assert steps[-1][-1] == "tokens 4 to 1600, weights 0, in 399 cuts up to position 407"
        lead = "It is under way, with 1,600 tokens in 1 call, and 1 restart interrupted it; the last restart that"
        assert page.text_content("#rollout-lead").startswith(lead)
        ended = "drifted by at most 0.75. The redo ended at weight version 0, because the weights differ."
        assert ended in cells(page, "crashes")[0][2]
        assert page.text_content("#safe") == (
            "Saved now: 1,600 tokens in 1 live rollout. A restart that goes forward keeps them all. "
            "A rollback to the start would lose 1,600 saved tokens."
        )

    noted = {"prefix_ledger.rollback": {"kind": "code", "modules": [MARKUP]}}
    accepted(journal, c.restore(from_scratch=True, meta=noted), *(three.join() for _ in range(12)))
    with opened(browser, drawn(url, tmp_path / "run.html")) as page:
        assert (page.text_content("#crashes-title"), page.locator("#crashes tbody tr").count()) == ("Crashes (13)", 12)
        page.get_by_text("Show 1 earlier crash").click()
        cost, _, how = cells(page, "crashes")[1]
        assert cost.startswith("Lost 1,600 saved tokens")
        assert f"rolled back to the start, because the program's code had changed in {MARKUP}." in how
        assert page.locator("#crashes tbody tr").count() == 13
        assert cells(page, "list") == [["r", "s0", "rolled back", "1,600", "1", "2"]]


def test_a_stuck_job_with_long_shard_names_on_a_phone(journal, url, sql, browser, tmp_path):
    c, shards = Commands(), [f"rollout-worker-{rank}.gpu-pool.example.internal" for rank in (8, 9, 10)]
    accepted(journal, c.start([STAND_IN], redo=True), c.join(STAND_IN), c.prepare(), c.fragment(1, STAND_IN))
    accepted(journal, c.reshard(shards), c.commit(), *map(c.join, shards), c.admit("r", shards[0]), c.begin("r"))
    accepted(journal, c.seal("r", "row"), c.complete("r"), c.retire("r"), c.prepare(), c.hold())
    tamper(sql, "UPDATE ledger_state.events SET at = now() - interval '10 hours' + position * interval '10 ms'")
    with opened(browser, drawn(url, tmp_path / "run.html"), viewport={"width": 375, "height": 740}) as page:
        assert cells(page, "checkpoints")[0][4] == "10.0 h"
        assert page.text_content("#silence").startswith("The job has recorded nothing for 10.0 h, since ")
        assert "and 10 in 1 retired rollout in the redo log" in page.text_content("#safe")
        assert STAND_IN not in page.inner_text("main")
        lanes = page.locator("#timeline text.name").all_text_contents()[:3]
        assert lanes == ["…-worker-8…", "…-worker-9…", "…worker-10…"]
        page.select_option("#axis", "time")
        # The labels fall on round hours, so their places depend on the time of day at which the job began.
        axis = "start => new Chart('timeline', 40, {unit: 'time', start}, {range: [0, 36000]}).axis()"
        for minutes in range(0, 180, 10):
            ticks = [tick.bounding_box() for tick in page.locator("#timeline .tick").all()]
            assert len(ticks) > 1
            assert all(one["x"] + one["width"] < other["x"] for one, other in pairwise([*ticks, {"x": 375}]))
            page.evaluate(axis, minutes * 60_000)


def test_a_wrong_rollout_or_file_costs_nothing(journal, url, tmp_path):
    crashed_run(journal)
    export = exported(url, tmp_path / "run.jsonl")
    with pytest.raises(UsageError, match="not an HTML page"):
        drawn(url, export)
    with pytest.raises(UsageError, match="nobody"):
        drawn(url, tmp_path / "run.html", ["nobody"])
    assert list(tmp_path.iterdir()) == [export]
