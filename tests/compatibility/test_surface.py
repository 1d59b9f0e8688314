"""A program that follows a release's user docs keeps working."""

from tests.compatibility.surface import PINNED, shown_in, surface


def test_what_the_released_docs_show_is_still_there(url):
    gone = set(PINNED.read_text().splitlines()) - surface(url)
    assert sorted(gone) == [], "if users gain by the change, remove these lines and put the step in CHANGELOG.md"


def test_only_what_the_docs_show_is_a_promise():
    pages = [
        "`run.retire(batch, outcome)` and `gc --watch`. In words: prepare.",
        "`runs` has `head`, not `last`",
    ]
    shown = [
        "prefix_ledger.AsyncRun.retire(outcome = 1) at 2",
        "prefix-ledger gc --watch",
        "view runs.head bigint",
    ]
    hidden = ["prefix_ledger.Run.prepare", "prefix_ledger.Run.retire(last) by name", "view runs.mode text"]
    assert list(shown_in(pages, hidden + shown)) == shown


def test_the_handles_keep_their_attributes(job):
    shard, _ = job.start()
    assert vars(job.run).keys() >= {"name", "launch", "shards", "store", "meta", "restored"}
    assert vars(shard).keys() >= {"name", "launch", "incarnation", "state", "inherited"}
    assert vars(job.run.prepare(0)).keys() >= {"number", "weight_version", "label", "meta", "timings"}
