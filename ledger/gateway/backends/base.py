"""What the gateway needs of whatever generates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.requests import Request


@dataclass(frozen=True)
class Model:
    """`identity` tells one model from another. The rest is what its engine can do."""

    identity: str
    context_length: int = 0
    is_vllm: bool = False
    continues: bool = False
    continues_seed: bool = False


class Backend(ABC):
    def headers_for(self, headers: dict[str, str]) -> dict[str, str]:
        """What the engine is sent of a client's headers."""
        return headers

    @abstractmethod
    async def model_for(self, request: Request) -> Model: ...

    @abstractmethod
    def can_continue(self, request: Request, model: Model) -> bool: ...

    @abstractmethod
    async def generate(self, draft: Draft, model: Model) -> None:
        """Takes the draft to its end, from wherever it stands."""

    @abstractmethod
    async def pass_through(self, request: HttpRequest, body: bytes, headers: dict[str, str]) -> Response:
        """Answers any other route, and keeps nothing."""

    @abstractmethod
    async def close(self) -> None: ...
