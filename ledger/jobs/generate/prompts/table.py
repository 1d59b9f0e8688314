"""A job's prompts, read once into a nameless SQLite file: they cost no memory, and cannot change under the job."""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from prefix_ledger.engines import Tokenizer
from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts.files import MAX_ROWS, read_rows
from prefix_ledger.jobs.generate.prompts.rows import FirstReleaseReader, Prompt, RowReader
from prefix_ledger.jobs.generate.settings import Job

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE prompts (number INTEGER PRIMARY KEY, id TEXT, fingerprint TEXT, data TEXT);
"""
_FIRST_REPEATED_ID = """
SELECT number, earlier FROM (SELECT number, lag(number) OVER (PARTITION BY id ORDER BY number) AS earlier FROM prompts)
WHERE earlier IS NOT NULL ORDER BY number LIMIT 1
"""
_PLACES_SHOWN = 5


class Prompts:
    """`digest` covers what the rows ask, their ids and their order, and nothing of how the file was saved.

    `known_digest` is that of the first `known` rows. A row's fingerprint covers the same, its number and `salt`.
    """

    def __init__(
        self,
        job: Job,
        tokenizer: Tokenizer,
        note: Callable[[str], None] = lambda text: None,
        *,
        known: int = 0,
        salt: str = "",
        started: datetime | None,
    ) -> None:
        """`started` is the date for chat templates, and None for a job that the first release began."""
        self._job, self._tokenizer, self._note, self._started = job, tokenizer, note, started
        self._count, self.known_digest = 0, ""
        self._database = sqlite3.connect("")
        reader = (RowReader if started else FirstReleaseReader)(job, has_template=_has_template(tokenizer))
        try:
            with self._naming_the_file():
                self._database.executescript(_SCHEMA)
                self._database.executemany("INSERT INTO prompts VALUES (?, ?, ?, ?)", self._read(reader, known, salt))
                for text in reader.notes():
                    note(text)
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
            raise UsageError(f"{self._job.prompts}{joint}{error.message}", error.details) from None
        except sqlite3.Error as error:
            raise UsageError(f"cannot copy the prompts to a temporary file: {error}. Set TMPDIR") from None

    def _read(self, reader: RowReader, known: int, salt: str) -> Iterator[tuple[int, str, str, str]]:
        job, digest = self._job, hashlib.sha256()
        rows = read_rows(job.prompts, reader.headings, job.encoding, self._note, any_text=self._started is None)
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
            self._note(f"Warning: ids repeat, first on {earlier} and {later}. --id-field names another field")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Prompt:
        return Prompt(*json.loads(self._value("data", number)))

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
        arguments = {**self._job.template_arguments, **(prompt.settings or {}).get("template_arguments", {})}
        if arguments and isinstance(prompt.content, str):
            raise UsageError("it is plain text, so the chat template's arguments would do nothing. Give --chat")
        return self._tokenizer.encode(
            prompt.content, tools=prompt.tools, template_arguments=arguments, now=self._started
        )

    def check(self, start: int) -> None:
        """Encodes each prompt from `start` on. Now, because a prompt cannot be mended once its job has it."""
        if len(self) - start >= 10_000:
            self._note(f"Checking that each of the {len(self) - start:,} prompts fits the model")
        too_long, longest, places = 0, 0, list[str]()
        with self._naming_the_file():
            for prompt in map(self.__getitem__, range(start, len(self))):
                try:
                    if (prompt.settings or {}).get("json_schema") is not None and self._job.endpoint is None:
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
                    f"{self._tokenizer.context_length:,} tokens ({', '.join(places)}"
                    f"{' and more' * (too_long > len(places))}; the longest has {longest:,})"
                )
                if not self._job.skip_too_long:
                    raise UsageError(f"{found}. Shorten them, or give --skip-too-long")
                self._note(f"Skipping: {found}")

    def close(self) -> None:
        self._database.close()


def _has_template(tokenizer: Tokenizer) -> bool:
    try:
        tokenizer.encode([{"role": "user", "content": "?"}])
    except UsageError as error:
        return "prompt_tokens" in error.details
    return True
