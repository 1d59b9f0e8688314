"""A `generate` that 0.1.0 left in mid-call ends as 0.1.0 would have ended it.

That release made all of the folder: the job, stopped by SIGTERM, and `unbroken.jsonl`. Its rows are those that today's
rules read otherwise or refuse.
"""

import shutil
from pathlib import Path

from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.settings import Job
from tests.compatibility.stored import restore_database, store_in
from tests.support.jobs.generate_jobs import ThreadPool, read_lines


def test_it_continues_in_mid_call_under_the_old_rules(empty_url, tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "unfinished-generate", tmp_path / "job")
    restore_database(stored, empty_url)
    job = Job(stored / "prompts.jsonl", stored / "out.jsonl", "synthetic", run="stored", samples=2, max_tokens=20)
    written = sum(len(line["token_ids"]) for line in read_lines(job.out))
    with store_in(stored / "store"):
        outcome = generate(job, empty_url, pool=ThreadPool(empty_url))
    assert job.out.read_bytes() == (stored / "unbroken.jsonl").read_bytes()
    assert 0 < written < outcome.tokens - outcome.tokens_generated == 141  # all that 0.1.0 had generated
    assert list(stored.glob("store/*/.packs/*")) == []
