"""`python -m tests.support.services.gym_model_server PORT [SETTINGS]`: Gym's own vLLM model server, on OPENAI_BASE_URL.

SETTINGS is Gym's global configuration, as JSON.
"""

import json
import os
import sys
from contextlib import asynccontextmanager

import uvicorn
from nemo_gym.config_types import BaseServerConfig
from nemo_gym.server_utils import GlobalAIOHTTPAsyncClientConfig, ServerClient, set_global_aiohttp_client
from omegaconf import DictConfig
from responses_api_models.vllm_model.app import VLLMModel, VLLMModelConfig


@asynccontextmanager
async def _with_client(_):
    async with set_global_aiohttp_client(GlobalAIOHTTPAsyncClientConfig()):
        yield


def main(port, settings="{}"):
    """As Gym's launcher would start it, but without Ray and a head server."""
    place = {"host": "127.0.0.1", "port": port}
    engine = {"base_url": os.environ["OPENAI_BASE_URL"], "api_key": "none", "model": "tiny"}
    settings = json.loads(settings)
    training = {"return_token_id_information": "token_id_capture" not in settings, "uses_reasoning_parser": False}
    config = VLLMModelConfig(name="policy", entrypoint="app.py", **place, **engine, **training)
    head = ServerClient(head_server_config=BaseServerConfig(**place), global_config_dict=DictConfig(settings))
    app = VLLMModel(config=config, server_client=head).setup_webserver()
    app.router.lifespan_context = _with_client
    uvicorn.run(app, **place)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
