"""What a row asks: which of its fields is the prompt, which the id, and what else shapes the question."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts import chats, choices, providers, row_settings
from prefix_ledger.jobs.generate.prompts.chats import Message
from prefix_ledger.jobs.generate.prompts.files import Row, name_the_field, plain_name
from prefix_ledger.jobs.generate.prompts.row_template import RowTemplate
from prefix_ledger.jobs.generate.settings import Job

# The first group that the file's first row has is the one used: a Gym row, for one, also has a `question`.
_PROMPT_FIELDS = (
    ("prompt", "messages"),
    ("body", "responses_create_params", "conversations", "conversation", "turns", "instruction"),
    ("question", "problem", "query"),
    ("text", "input", "prompts", "questions"),
    ("params", "request", "contents"),
)
_QUESTIONS = _PROMPT_FIELDS[2]
_REQUESTS = ("body", "responses_create_params", "params", "request")
_TEMPLATE = "--template"  # in the place of a field
_CHATS = ("messages", "conversations", "conversation")
_PLAIN_TEXTS = ("prompt", "prompts", "text")
_ID_FIELDS = (
    ("id", "custom_id"),
    ("task_id", "question_id", "prompt_id", "problem_id", "instance_id", "sample_id", "unique_id", "uid", "uuid"),
    ("idx", "index", "key"),
)
_ABOUT_THE_REQUEST = ("model", "stream", "user", "metadata", "store", "method", "url")
# Data sets keep what a question is about in these.
_PARTS_OF_A_QUESTION = ("context", "passage", "article", "documents")
_TOOLS_ELSEWHERE = "involved_classes"  # BFCL names the files that have an agent's tools
_GROUPS_OF_SETTINGS = ("sampling_params", "generation_kwargs", "generation_config")
_MOST_NAMES = 20

_plain_name = lru_cache(maxsize=1024)(plain_name)


class Prompt(NamedTuple):
    """`settings` are the row's own. `columns` are its fields but for the id, where OUT is to carry them."""

    place: str
    id: str | int | float
    content: str | list[Message]
    tools: list[dict[str, Any]] | None = None
    settings: dict[str, Any] | None = None
    columns: dict[str, Any] | None = None


class RowReader:
    """It counts what it took and what it left, and `notes` says so."""

    completes_questions = True  # with their choices and their passages

    def __init__(self, job: Job, *, has_template: bool) -> None:
        self._job, self._has_template = job, has_template
        self._ignored = set(map(plain_name, job.ignore_fields))
        self._prompt_fields: tuple[str, ...] = (plain_name(job.prompt_field),) if job.prompt_field else ()
        self._id_fields: tuple[str, ...] | None = (plain_name(job.id_field),) if job.id_field else None
        self._taken: dict[str, None] = {}
        self._unused: dict[str, None] = {}
        self._warnings: Counter[str] = Counter()
        self._template = None if job.template is None else RowTemplate(job.template)
        usual = tuple(name for group in _PROMPT_FIELDS[:-1] for name in group)  # the last has requests, and no texts
        self.headings = self._template.names if self._template else self._prompt_fields or usual

    @property
    def ids_must_differ(self) -> bool:
        """An id that was only guessed may well name a task that several rows share."""
        return bool(self._job.id_field) or self._id_fields in ((), _ID_FIELDS[0])

    def notes(self) -> Iterator[str]:
        if self._taken:
            yield f"Took {'; '.join(self._taken)}"
        if self._unused:
            yield f"Not sent to the model: {', '.join(self._unused)}"
        for warning, rows in self._warnings.items():
            yield f"Warning, in {rows:,} {'row' if rows == 1 else 'rows'}: {warning}"

    def read(self, row: Row, index: int) -> Prompt:
        """A prompt without an id has its `index`."""
        record = {"prompt": row.value} if isinstance(row.value, str) else row.value
        if not isinstance(record, dict):
            raise UsageError('it must be an object, such as {"prompt": "..."} or {"messages": [...]}')
        fields = self._filled(record)
        found_choices = choices.find(fields)
        field = self._fill(self._template, fields, record) if self._template else self._prompt_field(fields, record)
        id_field = self._id_field(fields)
        given_id = index if id_field is None else checked_id(fields.pop(id_field), id_field)
        if self._template:
            fields = {name: value for name, value in fields.items() if name not in self._template.names}
        elif field == "contents" and providers.is_geminis(fields[field]):
            fields = {"request": {name: value for name, value in record.items() if _plain_name(name) in fields}}
            field = self._open_request("request", fields)
        elif field in _REQUESTS and isinstance(fields[field], dict):
            field = self._open_request(field, fields)
        else:
            source = f"the prompts from `{field}`" if record is row.value else "each line or item as a prompt"
            self._taken[source] = None
            self._open_turns(field, fields, from_table=row.from_table)
        self._take_functions(fields)
        question = fields[field]
        self._add_choices(found_choices, field, fields, record)
        self._add_passages(question, field, fields)
        if media := next((name for name in chats.MEDIA if fields.get(name)), None):
            raise UsageError(
                f"it has `{media}`, and only text can be sent. To go on without, give --ignore-field {media}"
            )
        tools = chats.tools_of(fields.pop("tools")) if "tools" in fields else None
        if tools:
            self._taken["`tools`"] = None
        content = self._content(field, fields, has_tools=bool(tools), from_table=row.from_table)
        settings = row_settings.settings_of(fields)
        self._note_the_rest(fields)
        columns = {k: v for k, v in record.items() if _plain_name(k) != id_field} if self._job.keep_columns else None
        return Prompt(row.place, given_id, content, tools or None, settings or None, columns)

    def _filled(self, record: dict[str, Any]) -> dict[str, Any]:
        """By their plain names. Of `Prompt` and `prompt`, the second is meant."""
        fields = {
            name: value
            for given, value in record.items()
            if (name := _plain_name(given)) == given or name not in record
        }
        return {name: value for name, value in fields.items() if value is not None and name not in self._ignored}

    def _fill(self, template: RowTemplate, fields: dict[str, Any], record: dict[str, Any]) -> str:
        present = set(map(_plain_name, record)) - self._ignored
        if absent := [name for name in template.names if name not in present]:
            raise UsageError(f"it has no `{absent[0]}`, which --template names")
        empty = [name for name in template.names if fields.get(name) in (None, "")]
        if len(empty) == len(template.names):
            raise UsageError("the prompt is empty")
        self._warnings.update(f"`{name}`, which --template names, is empty" for name in empty)
        self._taken["the prompts from --template"] = None
        fields[_TEMPLATE] = template.fill(fields)
        return _TEMPLATE

    def _prompt_field(self, fields: dict[str, Any], record: dict[str, Any]) -> str:
        if not self._prompt_fields:
            present = set(map(_plain_name, record)) - self._ignored
            self._prompt_fields = next((group for group in _PROMPT_FIELDS if present & set(group)), ())
        found = [name for name in self._prompt_fields if name in fields]
        if len(found) == 1:
            return found[0]
        if found:
            raise UsageError(f"it has more than one field that could be the prompt. {name_the_field(found)}")
        if set(map(_plain_name, record)) & set(self._prompt_fields):
            raise UsageError("the prompt is empty")
        wanted = " or ".join(f"`{name}`" for name in self._prompt_fields or _PROMPT_FIELDS[0])
        if not (possible := [name for name, value in record.items() if _could_be_a_prompt(value)]):
            raise UsageError(f"it needs {wanted}, and has no text or chat at its top level. Make each prompt a row")
        raise UsageError(f"it needs {wanted}. {name_the_field(possible)}")

    def _id_field(self, fields: dict[str, Any]) -> str | None:
        if self._id_fields is None or (not self._id_fields and "id" in fields):
            self._id_fields = next((group for group in _ID_FIELDS if fields.keys() & set(group)), ())
        found = [name for name in self._id_fields if name in fields]
        if self._job.id_field and not found:
            raise UsageError(f"it has no `{self._job.id_field}`, which --id-field names")
        if len(found) > 1 and "id" not in found:
            names = ", ".join(f"`{name}`" for name in found)
            raise UsageError(f"it has more than one field that could be the id. Give --id-field with one of {names}")
        if not found:
            return None
        field = "custom_id" if "custom_id" in found and "body" in fields else found[0]
        self._taken[f"the ids from `{field}`"] = None
        return field

    def _open_request(self, field: str, fields: dict[str, Any]) -> str:
        """Puts an OpenAI request's own fields among the row's, and gives the one that has its prompt."""
        if not re.search(r"(completions|responses)/?$", str(fields.get("url", "completions"))):
            raise UsageError("its `url` is not that of chat completions, completions or responses")
        request = self._filled(self._as_openai(field, given := fields.pop(field)))
        if isinstance(request.get("extra_body"), dict):
            request |= self._filled(request.pop("extra_body"))
        if (inner := next((name for name in ("messages", "prompt", "input") if name in request), None)) is None:
            raise UsageError(f"its `{field}` needs `messages`, `prompt` or `input`")
        request = providers.from_responses(request)
        self._taken[f"the prompts from `{field}.{'contents' if 'contents' in given else inner}`"] = None
        fields |= request
        for name in _ABOUT_THE_REQUEST:
            fields.pop(name, None)
        return inner

    def _as_openai(self, field: str, request: dict[str, Any]) -> dict[str, Any]:
        if "contents" in request:
            return providers.from_gemini(request)
        return providers.from_anthropic(request) if field == "params" or "anthropic_version" in request else request

    def _open_turns(self, field: str, fields: dict[str, Any], *, from_table: bool) -> None:
        fields[field], turns = chats.first_turn(fields[field], field, from_table=from_table)
        self._warnings.update([f"only the first of the turns in `{field}` is asked"] * (turns > 1))

    def _take_functions(self, fields: dict[str, Any]) -> None:
        if "tools" not in fields and (tools := providers.bfcl_tools(fields.get("function"))) is not None:
            del fields["function"]
            fields["tools"] = tools

    def _add_choices(
        self, found: choices.Found | None, field: str, fields: dict[str, Any], record: dict[str, Any]
    ) -> None:
        """They go after a question that does not have them yet. Where that may be wrong, a warning names them."""
        if found is None or field in found.names or not (names := [each for each in found.names if each in fields]):
            return
        prompt = fields[field]
        if found.are_in(text := chats.as_text(prompt), by_label=field in _QUESTIONS):
            return
        for name in names:
            del fields[name]
        shown = f"`{names[0]}`" + " and the columns after it" * (len(names) > 1)
        # A list beside a text that is to be continued has the continuations that a benchmark scores.
        is_built = field == _TEMPLATE or (field in _PLAIN_TEXTS and names[0] in choices.LISTS)
        may_add = self.completes_questions and _is_question(prompt) and not is_built
        if may_add and (lines := found.lines_for(text, record)):
            fields[field] = f"{prompt}\n{lines}"
            self._taken[f"the choices from {shown}, on lines after the question"] = None
        else:
            self._warnings[f"what looks like its choices, in {shown}, is not sent. --template can put it in"] += 1

    def _add_passages(self, question: Any, field: str, fields: dict[str, Any]) -> None:
        """They go before a bare question. Any other prompt was built by someone, and only a warning names them."""
        names = [name for name in _PARTS_OF_A_QUESTION if name != field and fields.get(name)]
        for name in reversed(names):
            if chats.is_gap(value := fields.pop(name)):
                continue
            parts = value if isinstance(value, list) else [value]
            if isinstance(question, str) and all(_quotes(question, chats.as_text(part)) for part in parts):
                continue
            if self.completes_questions and field in (*_QUESTIONS, "instruction") and _is_question(question):
                fields[field] = f"{chats.as_passage(value)}\n\n{fields[field]}"
                self._taken[f"`{name}`, before the question"] = None
            else:
                warning = f"`{name}` looks like a part of the question, and is not sent. --template can put it in"
                self._warnings[warning] += 1

    def _content(self, field: str, fields: dict[str, Any], *, has_tools: bool, from_table: bool) -> str | list[Message]:
        value = fields.pop(field)
        if from_table and isinstance(value, str) and (field in _CHATS or chats.OPENING.match(value)):
            value = chats.from_json_text(value, f"`{field}`")
        if not value and value != 0:
            raise UsageError("the prompt is empty")
        if not isinstance(value, str | list):
            raise UsageError(f"`{field}` must be text, or a list of objects with `role` and `content`")
        system = self._text(fields, "system") or self._text(fields, "system_prompt")
        if isinstance(value, str) and field not in _CHATS:
            history: list[Message] = []
            if field == "instruction":
                value = "\n\n".join(filter(None, [value, self._text(fields, "input")]))
                history = self._history(fields.pop("history", []))
            needs_chat = system or self._job.system or has_tools or history
            usually_chat = field not in _PLAIN_TEXTS and self._has_template
            if needs_chat and self._job.chat is False:
                raise UsageError("it has a system message, tools or a history, and --no-chat cannot show them")
            if not (needs_chat or (usually_chat if self._job.chat is None else self._job.chat)):
                self._taken["text as it is, with no chat template"] = None
                return value
            self._taken["text as a user's message"] = None
            messages = [*history, {"role": "user", "content": value}]
        else:
            messages = self._unanswered(chats.messages_of(value, field))
        if messages[0]["role"] in ("system", "developer"):
            self._warnings.update(["its chat's own system message is used, and not `system`"] * bool(system))
        elif system := system or self._job.system:
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _text(self, fields: dict[str, Any], name: str) -> str | None:
        if not isinstance(text := fields.pop(name, None), str | None):
            raise UsageError(f"`{name}` must be text. If it is not part of the prompt, give --ignore-field {name}")
        if text:
            self._taken[f"`{name}`"] = None
        return text

    def _history(self, pairs: Any) -> list[Message]:
        pairs = chats.from_json_text(pairs, "`history`")
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise UsageError("`history` must be a list of [question, answer] pairs")
        return [{"role": role, "content": pair[at]} for pair in pairs for at, role in enumerate(("user", "assistant"))]

    def _unanswered(self, messages: list[Message]) -> list[Message]:
        if messages[-1]["role"] == "assistant":
            self._warnings["the chat ends with the assistant's answer, which is left out and generated anew"] += 1
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise UsageError("its chat has only the assistant's messages")
        return messages

    def _note_the_rest(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if name in row_settings.APPLIED:
                self._taken[f"each row's own `{name}`"] = None
            elif name in row_settings.NOT_APPLIED:
                if value not in (*row_settings.NOT_APPLIED[name], [], {}):
                    advice = ". --samples sets the number of results" if name == "n" else ""
                    self._warnings[f"`{name}` is not applied{advice}"] += 1
            elif name == _TOOLS_ELSEWHERE and value:
                self._warnings[f"the tools that `{name}` names are not sent. Put them in `function`"] += 1
            elif name in _GROUPS_OF_SETTINGS and value:
                self._warnings[f"`{name}` is not applied. Give each setting a field of its own"] += 1
            elif len(self._unused) < _MOST_NAMES and len(name) <= 40:
                self._unused[f"`{name}`"] = None


def _is_question(prompt: Any) -> bool:
    return isinstance(prompt, str) and bool(prompt.strip()) and not chats.OPENING.match(prompt)


def _quotes(question: str, passage: str) -> bool:
    """Only as whole words, since "Multiply by 15" does not have the passage "5"."""
    passage = passage.strip()
    whole = rf"(?<!\w){re.escape(passage)}(?!\w)"
    return not passage or (passage in question and bool(re.search(whole, question, re.ASCII)))


def _could_be_a_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, dict) and not each.keys().isdisjoint(("role", "from")) for each in value)
    return "messages" in value if isinstance(value, dict) else isinstance(value, str | None)


def checked_id(given: Any, field: str) -> str | int | float:
    if isinstance(given, float) and abs(given) <= 2**53:  # spreadsheets and data frames write 7 as 7.0
        return int(given) if given.is_integer() else given
    if isinstance(given, str | int) and not isinstance(given, bool):
        return given
    raise UsageError(f"`{field}` must be text or an exact number")
