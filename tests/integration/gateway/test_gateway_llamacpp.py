"""The gateway on a real llama-server, which continues nothing and scores only the next token."""

import pytest

from prefix_ledger.engines import open_tokenizer
from prefix_ledger.engines.servers import witness
from tests.support.engines.llama_server import LlamaServer, write_model

pytestmark = pytest.mark.peers

MESSAGES = [{"role": "user", "content": "hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": -1},
    "/v1/responses": {"input": "hi", "stream": True},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 99},
}


def test_answers_outlast_a_restart_of_the_server_but_not_other_weights_in_its_file(serve, stack, tmp_path):
    server = stack.enter_context(LlamaServer(tmp_path, "--grammar", "root ::= [a-z]{6}"))
    gateway = serve("--endpoint", server.url)

    def look():
        replies = [
            gateway.post(route, body | {"model": "any"}, Idempotency_Key=route) for route, body in BODIES.items()
        ]
        assert [each.status_code for each in replies] == [200] * 3, replies[0].text
        with open_tokenizer(server.model, server.url) as tokenizer:
            return {each.content for each in replies}, tokenizer._witness

    def restart(seed):
        server.kill()
        write_model(server.path, seed)
        server.start()
        return look()

    first, same, other = look(), restart(0), restart(1)
    assert (same[0] == first[0], witness.agree(first[1], same[1])) == (True, True)
    assert (other[0] & first[0], witness.agree(first[1], other[1])) == (set(), False)
