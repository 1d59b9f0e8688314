"""The manual holds together: its contents list every page, and every link and anchor leads somewhere."""

import re

import pytest

from tests.support.processes import ROOT

CONTENTS = ROOT / "docs/README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    """A comment in a code block looks like a heading, and a subscripted call like a link."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_the_contents_list_every_page():
    assert set(PAGES) - {CONTENTS} - {to for to, _ in links(CONTENTS)} == set()


def test_every_source_file_that_the_manual_names_exists():
    named = re.findall(r"`((?:ledger|gc|cli|tests|examples)/[\w/]+\.py)`", "".join(map(prose, PAGES)))
    assert len(named) > 10
    assert [path for path in named if not (ROOT / path).exists()] == []
