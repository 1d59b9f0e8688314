"""The side in the engine's process: saved tokens become output, as those of a preempted request are."""

from __future__ import annotations

from array import array
from concurrent.futures import Future
from typing import Any

from vllm.v1.request import Request

# A method that the plug-in adds to the engine. An engine without it would ignore the saved tokens.
HANDSHAKE = "prefix_ledger_protocol"
_ARGUMENT = "prefix_ledger_saved_ids"


class RejectedByGrammar(ValueError):
    pass


def attach_ids(params: Any, ids: list[int]) -> None:
    """They travel as bytes. JSON has none, so a client cannot put unchecked ids here through `vllm_xargs`."""
    params.extra_args = {**(params.extra_args or {}), _ARGUMENT: array("I", ids).tobytes()}


def saved_ids(params: Any) -> list[int]:
    packed = params and params.extra_args and params.extra_args.get(_ARGUMENT)
    return array("I", packed).tolist() if isinstance(packed, bytes) else []


def resume(grammars: Any, sent: Any, request: Any, saved: list[int]) -> None:
    """`sent` is the front end's request, and `request` the scheduler's form of it, which is not yet queued."""
    request.append_output_token_ids(saved)
    # Where it fills these in, the scheduler asserts that its cache held no more than the prompt. Ours may hold more.
    request.prefill_stats = None
    if request.use_structured_output:
        advance_grammar(grammars, sent, request, saved)


def advance_grammar(grammars: Any, sent: Any, request: Any, saved: list[int]) -> Future[Any]:
    """Makes the grammar that is compiling for `request` ready only once it has taken the saved tokens.

    That happens in the threads that compile grammars, and the scheduler passes over the request until then.
    """
    state = request.structured_output_request
    advanced: Future[Any] = Future()
    advanced.set_running_or_notify_cancel()

    def advance(compiled: Future[Any]) -> None:
        try:
            # vLLM looks for the end of reasoning in a request's tokens so far, so they go one by one into a copy.
            copy = Request.from_engine_core_request(sent, None)
            copy.structured_output_request.grammar = grammar = compiled.result()
            for position, token in enumerate(saved):
                # The releases that have this method write a token to their log if they fail to accept it.
                is_valid = not hasattr(grammars, "validate_tokens") or grammars.validate_tokens(copy, [token])
                copy.append_output_token_ids(token)
                if not is_valid or not grammars.accept_tokens(copy, [token]):
                    raise RejectedByGrammar(f"The grammar rejects the saved token at position {position}.")
            state.reasoning_ended = copy.structured_output_request.reasoning_ended
            state.reasoner = copy.structured_output_request.reasoner
            advanced.set_result(grammar)
        except Exception as error:
            advanced.set_exception(error)

    compiling, state.grammar = state._grammar, advanced
    compiling.add_done_callback(lambda compiled: grammars.executor.submit(advance, compiled))
    return advanced
