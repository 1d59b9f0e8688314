"""A job's prompts, read once into a nameless SQLite file: they cost no memory, and cannot change under the job."""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prefix_ledger.engines import Tokenizer
from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.plan import Plan
from prefix_ledger.jobs.generate.prompts.earlier_rows import FirstReleaseReader, SecondReleaseReader
from prefix_ledger.jobs.generate.prompts.files import MAX_ROWS, Row, read_rows
from prefix_ledger.jobs.generate.prompts.rows import Prompt, RowReader
from prefix_ledger.jobs.generate.settings import Job, digest_of

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE prompts (number INTEGER PRIMARY KEY, id TEXT, fingerprint TEXT, data TEXT);
"""
_FIRST_REPEATED_ID = """
SELECT number, earlier FROM (SELECT number, lag(number) OVER (PARTITION BY id ORDER BY number) AS earlier FROM prompts)
WHERE earlier IS NOT NULL ORDER BY number LIMIT 1
"""
_PLACES_SHOWN = 5
_MOST_REMARKS = 20


class Prompts:
    """`digest` covers what the rows ask, their ids and their order, and nothing of how the file was saved.

    `known_digest` is that of the rows that the plan already has. A row's fingerprint covers the same, its number, the
    plan's settings, and those of the plan's digests that shape its result.
    """

    def __init__(
        self, job: Job, tokenizer: Tokenizer, plan: Plan, note: Callable[[str], None], *, describes: bool = True
    ) -> None:
        self.job, self.tokenizer, self.note, self._started = job, tokenizer, note, plan.started
        self._count, self.known_digest, self._first_chat = 0, "", MAX_ROWS
        self._remarks: set[str] = set()
        self._database = sqlite3.connect("")
        salt = digest_of(plan.settings)
        kind, text_salt, chat_salt = RowReader, salt, salt
        if plan.is_from_earlier_release:
            kind = SecondReleaseReader if plan.started else FirstReleaseReader
            tokenizer._follow_second_release()
        else:
            text_salt, chat_salt = digest_of([salt, plan.digests.get("tokenizer")]), digest_of([salt, plan.digests])
        reader, describe = kind(job, has_template=_has_template(tokenizer)), note if describes else lambda text: None
        options = {"any_text": plan.started is None, "json_as_text": plan.is_from_earlier_release}
        rows = read_rows(job.prompts, reader.headings, job.encoding, describe, **options)
        try:
            with self._naming_the_file():
                self._database.executescript(_SCHEMA)
                records = self._read(rows, reader, plan.prompts, text_salt, chat_salt)
                self._database.executemany("INSERT INTO prompts VALUES (?, ?, ?, ?)", records)
                for text in reader.notes():
                    describe(text)
                self._check_ids(reader.ids_must_differ)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            joint = ", " if error.message.startswith(("line ", "row ")) else ": "
            raise UsageError(f"{self.job.prompts}{joint}{error.message}", error.details) from None
        except sqlite3.Error as error:
            raise UsageError(f"cannot copy the prompts to a temporary file: {error}. Set TMPDIR") from None

    def _read(
        self, rows: Iterator[Row], reader: RowReader, known: int, text_salt: str, chat_salt: str
    ) -> Iterator[tuple[int, str, str, str]]:
        digest = hashlib.sha256()
        for number, row in enumerate(rows):
            try:
                prompt = reader.read(row, number)
                extras = prompt[3:] if any(prompt[3:]) else ()
                asked = json.dumps([prompt.id, prompt.content, *extras], sort_keys=True).encode()
            except UsageError as error:
                raise UsageError(f"{row.place}: {error.message}") from None
            except RecursionError:
                raise UsageError(f"{row.place}: its JSON is nested too deeply") from None
            digest.update(asked)
            self._count = number + 1
            if self._count == known:
                self.known_digest = digest.hexdigest()
            if self._count > MAX_ROWS:
                raise UsageError(f"it has more than {MAX_ROWS:,} rows")
            salt = text_salt
            if not isinstance(prompt.content, str):
                salt, self._first_chat = chat_salt, min(self._first_chat, number)
            fingerprint = hashlib.sha256(f"{salt} {number} ".encode() + asked).hexdigest()[:16]
            yield number, ascii(str(prompt.id)), fingerprint, json.dumps(prompt)
        if not self._count:
            raise UsageError("it has no prompts")
        self.digest = digest.hexdigest()

    def _check_ids(self, must_differ: bool) -> None:
        if repeat := self._database.execute(_FIRST_REPEATED_ID).fetchone():
            later, earlier = (self[number].place for number in repeat)
            if must_differ:
                raise UsageError(f"{later}: its id is also that of {earlier}. Give every prompt an id of its own")
            self.note(f"Warning: ids repeat, first on {earlier} and {later}. --id-field names another field")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Prompt:
        return Prompt(*json.loads(self._value("data", number)))

    def has_chats(self, *, before: int = MAX_ROWS) -> bool:
        return self._first_chat < before

    def fingerprint(self, number: int) -> str:
        return self._value("fingerprint", number)

    def _value(self, column: str, number: int) -> str:
        return str(self._database.execute(f"SELECT {column} FROM prompts WHERE number = ?", [number]).fetchone()[0])

    def number_of(self, fingerprint: str) -> int | None:
        self._database.execute("CREATE INDEX IF NOT EXISTS by_fingerprint ON prompts (fingerprint)")
        found = self._database.execute("SELECT number FROM prompts WHERE fingerprint = ?", [fingerprint]).fetchone()
        return found[0] if found else None

    def encode(self, prompt: Prompt) -> list[int]:
        """Raises `UsageError`, with `prompt_tokens` in its details if the prompt is too long."""
        arguments = self.template_arguments(prompt)
        if arguments and isinstance(prompt.content, str):
            raise UsageError("it is plain text, so the chat template's arguments would do nothing. Give --chat")

        def remark(text: str) -> None:
            if text not in self._remarks and len(self._remarks) < _MOST_REMARKS:
                self._remarks.add(text)
                self.note(f"Warning, first for {prompt.place}: {text}")

        return self.tokenizer.encode(
            prompt.content, tools=prompt.tools, template_arguments=arguments, now=self._started, note=remark
        )

    def template_arguments(self, prompt: Prompt) -> dict[str, Any]:
        return {**self.job.template_arguments, **(prompt.settings or {}).get("template_arguments", {})}

    def check(self, start: int) -> None:
        """Encodes each prompt from `start` on. Now, because a prompt cannot be mended once its job has it."""
        if len(self) - start >= 10_000:
            self.note(f"Checking that each of the {len(self) - start:,} prompts fits the model")
        too_long, longest, places = 0, 0, list[str]()
        with self._naming_the_file():
            for prompt in map(self.__getitem__, range(start, len(self))):
                try:
                    if (prompt.settings or {}).get("json_schema") is not None and self.job.endpoint is None:
                        raise UsageError("its JSON schema needs a server: give --endpoint")
                    self.encode(prompt)
                except UsageError as error:
                    if "prompt_tokens" not in error.details:
                        raise UsageError(f"{prompt.place}: {error.message}") from None
                    too_long, longest = too_long + 1, max(longest, error.details["prompt_tokens"])
                    places = [*places, prompt.place][:_PLACES_SHOWN]
            if too_long:
                found = (
                    f"{too_long:,} of {len(self):,} prompts leave no room in the model's context of "
                    f"{self.tokenizer.context_length:,} tokens ({', '.join(places)}"
                    f"{' and more' * (too_long > len(places))}; the longest has {longest:,})"
                )
                if not self.job.skip_too_long:
                    raise UsageError(f"{found}. Shorten them, or give --skip-too-long")
                self.note(f"Skipping: {found}")

    def close(self) -> None:
        self._database.close()


def _has_template(tokenizer: Tokenizer) -> bool:
    try:
        tokenizer.encode([{"role": "user", "content": "?"}])
    except UsageError as error:
        return "prompt_tokens" in error.details or "left_out" in error.details
    return True
