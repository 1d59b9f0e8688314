"""Reading a file of prompts as `generate` does, with no job."""

import json
from contextlib import closing
from datetime import datetime

from prefix_ledger.engines import open_tokenizer
from prefix_ledger.jobs.generate.plan import Plan
from prefix_ledger.jobs.generate.prompts.table import Prompts
from prefix_ledger.jobs.generate.settings import Job

DIGESTS = open_tokenizer("synthetic").digests()


def load(tmp_path, data, name="mes prompts é.jsonl", digests=DIGESTS, **options):
    """The prompts, their digest and what was said of them. `data` is bytes or rows."""
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else "\n".join(map(json.dumps, data)).encode())
    job, notes = Job(tmp_path / name, tmp_path / "out", "synthetic", **options), []
    plan = Plan({}, datetime(2030, 1, 2), digests=digests or {}, is_from_earlier_release=digests is None)
    with closing(Prompts(job, open_tokenizer("synthetic"), plan, notes.append)) as prompts:
        prompts.check(0)
        return [prompts[number] for number in range(len(prompts))], prompts.digest, "\n".join(notes)


def read(*arguments, **options):
    return [(prompt.id, prompt.content) for prompt in load(*arguments, **options)[0]]
