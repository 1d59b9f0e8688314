"""A launch's prompts, and whether they and the model's tokenizer are still those that the job began with."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from prefix_ledger.engines import Tokenizer
from prefix_ledger.engines.answers import AnswerParser, parser_for
from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.lines import read_back
from prefix_ledger.jobs.generate.out_file import Receipt
from prefix_ledger.jobs.generate.plan import Plan
from prefix_ledger.jobs.generate.prompts.table import Prompts
from prefix_ledger.jobs.generate.settings import Job, digest_of


class Inputs:
    """`plan` is the given one, with what has been found out. `parser` splits a chat's result for OpenAI's format."""

    def __init__(self, job: Job, name: str, plan: Plan, tokenizer: Tokenizer, note: Callable[[str], None]) -> None:
        self._job, self._name, self._tokenizer, self._note = job, name, tokenizer, note
        self.parser: AnswerParser | None = None
        digests = tokenizer.digests()
        if job.output_format == "openai" and not plan.is_from_earlier_release:
            self.parser = parser_for(tokenizer)
            digests["parser of reasoning and tool calls"] = digest_of(self.parser.behaviour())
        self.plan = replace(plan, digests=digests)
        self.prompts = Prompts(job, tokenizer, self.plan, note)
        try:
            plan.require_same_digests(name, digests, had_chats=self.prompts.has_chats(before=plan.prompts))
            plan.require_same_prompts(name, len(self.prompts), self.prompts.known_digest)
        except UsageError:
            self.close()
            raise

    def take_over(self) -> Receipt:
        """The ledger does not know the job, so OUT's own lines have to show that they are its results."""
        job = self._job
        try:
            return self._read_back()
        except UsageError as error:
            if job.prompts.is_file():  # a pipe cannot be read again
                with suppress(UsageError):
                    return self._read_back_as_earlier_release()
            raise UsageError(
                f"{job.parquet or job.out} exists, this ledger has no run {self._name} that wrote it, and "
                f"{error.message}. To continue a job, give its settings, or its --run and --url. To start one, choose "
                f"another -o or remove {job.out if job.parquet and not job.parquet.exists() else 'the file'}"
            ) from None

    def _read_back(self) -> Receipt:
        order, receipt = read_back(self._job.out, self.prompts)
        self.plan = replace(self.plan, blocks=tuple(order.grown(len(self.prompts), self._job.samples).blocks))
        return receipt

    def _read_back_as_earlier_release(self) -> Receipt:
        """Its fingerprints do not cover the tokenizer."""
        self.close()
        self.plan, self.parser = replace(self.plan, is_from_earlier_release=True), None
        self.prompts = Prompts(self._job, self._tokenizer, self.plan, self._note, describes=False)
        return self._read_back()

    def close(self) -> None:
        self.prompts.close()
