"""A real llama-server on loopback, with a tiny random model that is written on the spot."""

from contextlib import ExitStack

import numpy as np

from tests.support.processes import free_port, spawn, wait_until
from tests.support.tools import tool

CONTEXT = 2048
EOS, END_OF_TURN = 2, 3
FIRST_BYTE = 4
_SPECIAL = ["<unk>", "<s>", "</s>", "<|im_end|>"]
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_WORDS = ["▁", *_LETTERS, *(f"▁{letter}" for letter in _LETTERS)]
_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'critic' %}{{ raise_exception(m.content) }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(path, seed=0):
    """Most of its vocabulary is single bytes, so its output is full of unfinished UTF-8."""
    import gguf

    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *_WORDS]
    kinds = gguf.TokenType
    width = 64
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([kinds.UNKNOWN] + [kinds.CONTROL] * 3 + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(_WORDS))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(_TEMPLATE)

    random = np.random.default_rng(seed)
    for name in ("token_embd", "output"):
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.4, (len(tokens), width)).astype(np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", random.normal(0, 0.15, (width, width)).astype(np.float32))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class LlamaServer:
    """`with LlamaServer(folder) as server` gives `server.url`; `kill` and `start` keep the port."""

    model = "tiny.gguf"

    def __init__(self, folder, *flags, router=False):
        self.path = write_model(folder / self.model)
        self._models = ["--models-dir", folder] if router else ["-m", self.path]
        self._log = folder / "llama-server.log"
        self._flags = flags
        self._port = free_port()
        self._running = ExitStack()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        command = [tool("llama-server"), *self._models, "--host", "127.0.0.1", "--port", self._port, "--offline"]
        command += ["--threads", 1, "--parallel", 2, "--ctx-size", 2 * CONTEXT, "--no-warmup", "--cache-ram", 0]
        # A float32 cache keeps the rounding of a continued call too small to change a greedy token.
        command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", *self._flags]
        with ExitStack() as stack, self._log.open("ab") as log:
            self.process = stack.enter_context(spawn(*command, stdout=log, stderr=log))
            wait_until(self._is_ready)
            self._running = stack.pop_all()
        return self

    def _is_ready(self):
        import httpx

        assert self.process.poll() is None, self._log.read_text(errors="replace")[-2000:]
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    def kill(self):
        self._running.close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
