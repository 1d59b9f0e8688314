"""A program written against a release keeps working in every later one."""

from tests.compatibility.surface import PINNED, surface


def test_the_public_surface_is_the_pinned_one(url):
    now, pinned = surface(url), set(PINNED.read_text().splitlines())
    assert sorted(pinned - now) == [], "these are released, and may not change or go"
    assert sorted(now - pinned) == [], "these would be promised for ever: pin them, or make them private"


def test_the_handles_keep_their_attributes(job):
    shard, _ = job.start()
    assert vars(job.run).keys() >= {"name", "launch", "shards", "store", "meta", "restored"}
    assert vars(shard).keys() >= {"name", "launch", "incarnation", "state", "inherited"}
    assert vars(job.run.prepare(0)).keys() >= {"number", "weight_version", "label", "meta", "timings"}
