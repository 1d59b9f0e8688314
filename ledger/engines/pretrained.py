"""The tokenizer, limits and identity of a Hugging Face model, read without its weights."""

from __future__ import annotations

import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from prefix_ledger.core.errors import LedgerError, UsageError
from prefix_ledger.core.text import printable
from prefix_ledger.engines.tokenizer import Chat, Tokenizer

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NO_LIMIT = 2**31
_SAMPLES_PER_FILE = 256
_SAMPLE_BYTES = 4096


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Load without progress bars or advice, and turn the many ways to fail into one error."""
    logging: Any = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except LedgerError:
        raise
    except Exception as error:
        cause = printable(str(error).strip().partition("\n")[0]) or type(error).__name__
        raise UsageError(f"Cannot load the model {model!r}: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class PretrainedTokenizer(Tokenizer):
    def __init__(self, model: str, network: Any = None, tokenizer: Any = None) -> None:
        """`network` and `tokenizer` are the model's, where the caller has already loaded them."""
        self._model = model
        with loading(model):
            if network is None:
                self.config: Any = self._config()
                generation, self.identity = self._generation_config(), f"transformers:{_version(model)}"
            else:
                self.config = network.config
                generation, self.identity = network.generation_config, f"transformers:{model}@loaded"
            if tokenizer is None:
                tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            self._tokenizer: Any = tokenizer
            # Without its files, transformers builds a tokenizer of special tokens alone and says nothing.
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise UsageError(f"The model {model!r} has no tokenizer files.")
        template = json.dumps(tokenizer.chat_template, sort_keys=True)
        printed = {name: token for name, token in tokenizer.special_tokens_map.items() if name in template}
        self._template = template + json.dumps(printed, sort_keys=True, default=str)
        self._configured_eos_ids = _as_set(generation.eos_token_id)
        self.eos_ids = self._configured_eos_ids | _as_set(tokenizer.eos_token_id)  # as vLLM and SGLang do
        text_config = self.config.get_text_config(decoder=True)
        self.context_length = getattr(text_config, "max_position_embeddings", None) or _NO_LIMIT

    def _config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self._model, trust_remote_code=False)

    def _generation_config(self) -> Any:
        try:
            return transformers.GenerationConfig.from_pretrained(self._model)
        except OSError:
            return transformers.GenerationConfig.from_model_config(self.config)

    def _follow_first_release(self) -> None:
        super()._follow_first_release()
        self.eos_ids = self._configured_eos_ids or self.eos_ids

    def _vocabulary(self) -> object:
        """Not the tokenizer's files or saved form, which a new transformers may write differently."""
        tokens = sorted((number, token) for token, number in self._tokenizer.get_vocab().items())
        # The rules that join letters into tokens show in how a text of many tokens is split again.
        return tokens, self._encode_text(self._decode([number for number, _ in tokens[:: len(tokens) // 4096 + 1]]))

    def _encode_text(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    def _encode_chat(self, chat: Chat) -> list[int]:
        if not self._tokenizer.chat_template:
            raise UsageError(f"The model {self._model!r} has no chat template. Give `prompt` instead of `messages`.")
        if taken := sorted(chat.arguments.keys() & self._own_arguments):
            raise UsageError(f"`{taken[0]}` cannot be given as an argument of the chat template.")
        try:
            template = self._tokenizer.get_chat_template(tools=chat.tools or None)
            encoded = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools or None,
                add_generation_prompt=True,
                return_dict=True,
                tokenizer_kwargs={"verbose": False},
                chat_template=_dated(template, chat.now) if chat.now else template,
                **chat.arguments,
            )
        except Exception as error:
            # A template is the model's own program, and what it raises may quote the messages.
            raise UsageError(
                f"The chat template of {self._model!r} refused these messages ({type(error).__name__})."
            ) from None
        return list(encoded["input_ids"])

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": self._first_release, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(ids, **options))

    @cached_property
    def _own_arguments(self) -> set[str]:
        """These would steer transformers and not the template. `chat_template` would run a program from a data file."""
        return set(inspect.signature(self._tokenizer.apply_chat_template).parameters) - {"documents"}


class ServedTokenizer(PretrainedTokenizer):
    """The server runs the model, so its architecture may be one that needs custom code, or a newer transformers."""

    def _config(self) -> Any:
        try:
            return super()._config()
        except ValueError:
            return transformers.PreTrainedConfig.from_pretrained(self._model)


def served_tokenizer(model: str, loaded_from: str | None) -> ServedTokenizer:
    """`model` may be only the server's alias for the folder or hub name that it was `loaded_from`."""
    if not loaded_from or loaded_from == model or Path(model).is_dir():
        return ServedTokenizer(model)
    with suppress(UsageError):  # it may be a folder that only the server's machine has
        return ServedTokenizer(loaded_from)
    try:
        return ServedTokenizer(model)
    except UsageError:
        raise UsageError(
            f"The server's model {model!r} is {printable(loaded_from)!r}, and neither name gives a tokenizer here. "
            f"Copy its tokenizer and config.json to a folder named {Path(model).name!r}, and give that as the model."
        ) from None


def _dated(template: str, now: datetime) -> str:
    """transformers hands a template only plain data, so each call of its clock is replaced by the result."""
    return _CLOCK.sub(lambda call: json.dumps(now.strftime(call[2])), template)


def _as_set(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or [])


def _version(model: str) -> str:
    """A hub model's name and commit. For a folder, which may move or be overwritten, a fingerprint of its files."""
    folder = Path(model)
    if not folder.is_dir():
        return f"{model}@{Path(str(cached_file(model, 'config.json'))).parent.name}"
    digest = hashlib.sha256()
    for path in sorted({folder / "config.json", *folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")}):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"folder@{digest.hexdigest()[:40]}"
