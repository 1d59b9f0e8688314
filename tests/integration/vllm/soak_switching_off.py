"""The plug-in in a vLLM that is not as it expects. Each test starts vLLM anew, so they are in `make test-vllm`."""

import pytest

from tests.support.engines.scripted_model import write_scripted_model
from tests.support.engines.vllm_plugin import OPTIONS, chat, http, post
from tests.support.engines.vllm_server import Vllm, beside_vllm
from tests.support.processes import run
from tests.support.tools import tool

pytestmark = pytest.mark.isolated

LOADING = """
import sys, vllm
from vllm.plugins import load_general_plugins
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore

{change}
before = dict(vars(AsyncLLM)), dict(vars(EngineCore))
load_general_plugins()
print("is patched:", before != (dict(vars(AsyncLLM)), dict(vars(EngineCore))))
print("has the client:", "prefix_ledger.client" in sys.modules)
"""


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("", None),
        ("vllm.__version__ = '0.99.0'", "it knows vLLM 0.32 to 0.36, and this is 0.99.0"),
        ("del EngineCore.preprocess_add_request", "has no vllm.v1.engine.core:EngineCore.preprocess_add_request"),
        ("AsyncLLM._add_request = lambda self, requests: None", "AsyncLLM._add_request has other parameters"),
    ],
)
def test_a_vllm_that_it_does_not_know_is_left_as_it_is_with_one_line_in_the_log(tmp_path, change, cause):
    environment = {"PYTHONPATH": beside_vllm(tmp_path / "beside"), "PYTHONDONTWRITEBYTECODE": None}
    result = run(tool("vllm").with_name("python"), "-c", LOADING.format(change=change), env=environment, timeout=300)
    lines = (result.stdout + result.stderr).splitlines()
    assert f"is patched: {cause is None}" in lines and "has the client: False" in lines
    assert [cause in line for line in lines if "prefix-ledger" in line] == ([True] if cause else [])


def test_it_is_off_if_an_engine_does_not_have_it(tmp_path):
    # vLLM imports a parser's file after the plug-ins, in the engine's process too.
    (undo := tmp_path / "undo.py").write_text(
        "from vllm.v1.engine.core import EngineCore\n"
        "EngineCore.prefix_ledger_protocol = property(lambda self: self.no_such_method)\n"
    )
    model, log = write_scripted_model(tmp_path / "tiny"), tmp_path / "log"
    with Vllm(model, log, *OPTIONS, f"--reasoning-parser-plugin={undo}", plugin=True) as vllm:
        assert http.get(f"{vllm.url}/v1/prefix-ledger").status_code == 404
        assert post(vllm.url, *chat(), {}).json()["error"]["param"] == "prefix_ledger"
        assert http.post(vllm.url + chat()[0], json=chat()[1]).status_code == 200
    assert log.read_text().count("The prefix-ledger plug-in is off") == 1
