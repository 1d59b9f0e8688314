"""The report, in real Chromium."""

import json
import re

import pytest

from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.report.page import SAMPLED_ROLLOUTS, write_report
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
        assert saved.startswith("Saved generating 4 tokens in 1 rollout, about ")
        assert saved.endswith("Of 10 recorded tokens: 4 reused; 6 lost to the rollback.")
        assert re.fullmatch(
            r"The whole job restarted at .* UTC.Launch 2 rolled back to checkpoint 1. Position 11.", died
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
        assert rejoin[0].endswith("Of 27 recorded tokens: 20 reused; 7 kept, but not used before the next restart.")
        assert rejoin[2].startswith("Shard w1 restarted at 2026-01-01 00:01:48 UTC")
        assert restore[0].endswith("20 reused; 7 kept, but not used yet.")
        assert "went forward from checkpoint 61" in restore[2]
        assert "4 KiB condemned" in page.locator("#storage-note").text_content()
        assert page.locator("#checkpoints-note").text_content() == (
            "The slowest was checkpoint 1, open for 97 s. It waited for w1, for 96 s, then 1 s for the commit."
        )
        assert cells(page, "checkpoints")[0][-1] == "w0 and w1, which never contributed"
        assert page.locator("#timeline rect.open").first.bounding_box()["width"] > 200
        assert page.locator("#rollout option").all_text_contents() == ["r1", "r2", "r10"]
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
        assert page.locator("#rollout option").all_text_contents() == [MARKUP]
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
        assert page.locator("#steps").text_content() == "No rollout was admitted."
    for step in (lambda name: c.admit(name, name), c.begin, lambda name: c.cut(name, name)):
        accepted(journal, *map(step, shards))
    with opened(browser, drawn(url, tmp_path / "run.html", ["w299"])) as page:
        names = page.locator("#rollout option").all_text_contents()
        assert (page.input_value("#rollout"), len(names)) == ("w299", SAMPLED_ROLLOUTS + 1)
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
