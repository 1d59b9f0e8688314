"""What the gateway needs of whatever generates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.requests import HttpError, Json, Request


@dataclass(frozen=True)
class Model:
    """`identity` is its name and path, and `witness` the evidence of its weights. The rest is what it can do."""

    identity: str
    witness: str = ""
    context_length: int = 0
    is_vllm: bool = False
    continues: frozenset[str] | None = None
    """As a source's, or None if it cannot take saved tokens in a prompt."""
    plugin: frozenset[str] | None = None
    """What our plug-in continues, if the server has it."""


class Backend(ABC):
    def headers_for(self, headers: dict[str, str]) -> dict[str, str]:
        """What the engine is sent of a client's headers."""
        return headers

    @abstractmethod
    async def model_for(self, request: Request, *, for_saved_work: bool = False) -> Model:
        """As it was last seen. Before saved work is given, it is looked at again."""

    def doubt_models(self) -> None:  # noqa: B027 (an engine in this process keeps its model)
        """Says that the engine may have been given other weights."""

    @abstractmethod
    def can_continue(self, request: Request, model: Model) -> bool: ...

    @abstractmethod
    async def generate(self, draft: Draft, model: Model) -> None:
        """Takes the draft to its end, from wherever it stands."""

    async def ask(self, path: str, body: Json, request: Request) -> Any:
        """A short request on the gateway's own account, with the credentials of the client's `request`."""
        raise HttpError(404, "not_found", f"{path} needs an inference server. Give `serve` an --endpoint.")

    @abstractmethod
    async def pass_through(self, request: HttpRequest, body: bytes, headers: dict[str, str]) -> Response:
        """Answers any other route, and keeps nothing."""

    @abstractmethod
    async def close(self) -> None: ...
