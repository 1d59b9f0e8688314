"""Loopback stand-ins for vLLM and SGLang: their requests and replies, over a model that is a hash of its context."""

import json
import threading
import zlib
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EOS = 256
CONTEXT = 512


def write_tokenizer(folder):
    """A model folder with no weights: a byte-level tokenizer and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {piece: n for n, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "eos_token_id": EOS, "bos_token_id": EOS}))
    return str(folder)


def continuation(context, budget):
    """The (id, log-probability) pairs that the stand-ins' model gives."""
    context, tokens = list(context), []
    while len(tokens) < budget and not (tokens and context[-1] == EOS):
        state = zlib.crc32(repr(context).encode())
        context.append(EOS if state % 61 == 0 else 64 + state % 26)
        tokens.append((context[-1], -(state % 4096 + 1) / 1024))
    return tokens


def scores_of(prompt, weights, rounding=0.0):
    """What `echo` gives for a prompt and one more token. Other `weights` give unrelated scores."""
    return [None, *(rounding - 1 - zlib.crc32(f"{weights} {n}".encode()) % 900 / 100 for n in range(len(prompt)))]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, body):
        self.chunk(b"data: %b\n\n" % json.dumps(body, ensure_ascii=False).encode())

    def do_GET(self):
        stand_in = self.server.stand_in
        if stand_in.key and self.headers["Authorization"] != f"Bearer {stand_in.key}":
            self.reply(401, {"error": f"not {self.headers['Authorization']}"})
        elif self.path == "/v1/models":
            self.reply(200, {"object": "list", "data": [stand_in.card]})
        elif self.path in stand_in.pages:
            self.reply(200, stand_in.pages[self.path])
        else:
            self.reply(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            if body.get("echo") and self.server.stand_in.weights is not None:
                scores = scores_of(body["prompt"], self.server.stand_in.weights)
                self.reply(200, {"choices": [{"logprobs": {"token_logprobs": scores}}]})
            elif self.path == self.server.stand_in.path:
                self.server.stand_in.serve(self, body)
            elif self.path in self.server.stand_in.routes:
                self.reply(*self.server.stand_in.routes[self.path](body))
            else:
                self.reply(404, {"detail": "Not Found"})
        except ConnectionError:
            pass


class StandIn:
    """`with StandIn(folder) as server` gives `server.url`, and `server.model` to go with it.

    Each request takes one of `faults`, if any is left: an HTTP status, or (what, after how many events). What may be
    "reset", "torn", "end", "abort", "error", "refuse", "cap", "hang", "no_logprobs" or "truncate".
    `pace` is the seconds between events. `weights` decides how it scores a prompt, which with None it cannot.
    """

    def __init__(self, folder, *, pace=0.0, key=None):
        self.model = write_tokenizer(folder / "tiny")
        self.card = {"id": self.model, "root": self.model, "owned_by": self.kind, "max_model_len": CONTEXT}
        self.pace, self.key = pace, key
        self.pages = {"/model_info": {"model_path": self.model}} if self.kind == "sglang" else {}
        self.routes = {}  # from a path to a function of the body, which gives a status and a reply
        self.keyed_noise, self.weights = False, 0
        self.faults = deque()
        self.stop_ids = set()
        self.requests = []
        self._closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._http.request_queue_size = 256
        self._http.stand_in = self

    def __enter__(self):
        self._http.server_bind()
        self._http.server_activate()
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()

    def serve(self, handler, body):
        if not body.get("stream"):  # the probe of its noise
            start = len(body["prompt"]) if self.keyed_noise else 0
            return handler.reply(200, {"choices": [{"token_ids": list(range(start, start + body["max_tokens"]))}]})
        self.requests.append(body)
        prompt, budget, _ = self.read(body)
        try:
            fault = self.faults.popleft()
        except IndexError:
            fault = (None, None)
        if isinstance(fault, int):
            return handler.reply(fault, {"error": {"message": f"cannot serve {prompt}", "code": fault}})
        if not self.fits(len(prompt), budget):
            return handler.reply(400, {"error": {"message": f"The maximum context length is {CONTEXT}: {prompt}"}})
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.send_header("Transfer-Encoding", "chunked")
        handler.send_header("Connection", "close")
        handler.end_headers()
        if self._stream(handler, prompt, budget, *fault):
            handler.chunk(b"data: [DONE]\n\n")
            handler.chunk(b"")
        return None

    def _stream(self, handler, prompt, budget, fault, when):
        """Events of one token and of two by turns, as when a busy server merges them. False breaks the connection."""
        tokens = continuation(prompt, budget)
        tokens = tokens[: next((n + 1 for n, (token, _) in enumerate(tokens) if token in self.stop_ids), None)]
        start = 0
        for number in range(len(tokens)):
            now = fault if number == when else None
            if self._closing.wait(None if now == "hang" else self.pace):
                return False
            if now in ("reset", "torn", "end", "error", "refuse"):
                return self._break(handler, now, prompt)
            end = start if now == "abort" else min(start + 1 + number % 2, len(tokens))
            last = tokens[end - 1][0] if end == len(tokens) else None
            stopped = last == EOS or last in self.stop_ids
            finish = "abort" if now == "abort" else "stop" if stopped else "length" if last or now == "cap" else None
            read = prompt[1:] if now == "truncate" else prompt
            handler.event(self.event(read, tokens[:end], start, finish, logprobs=now != "no_logprobs"))
            if finish:
                break
            start = end
        return True

    def _break(self, handler, fault, prompt):
        if fault == "torn":
            handler.chunk(b'data: {"cho')
            handler.chunk(b"")
        if fault in ("error", "refuse"):
            handler.event({"error": {"message": f"failed on {prompt}", "code": 500 if fault == "error" else 400}})
        return fault not in ("reset", "torn")


class VllmStandIn(StandIn):
    kind, path = "vllm", "/v1/completions"

    def read(self, body):
        assert (body["model"], body["stream"], body["return_token_ids"]) == (self.card["id"], True, True)
        assert body["logprobs"] is not None
        return body["prompt"], body["max_tokens"], body

    def fits(self, prompt, budget):
        return prompt + budget <= CONTEXT

    def event(self, prompt, tokens, start, finish, logprobs):
        new = tokens[start:]
        choice = {
            "index": 0,
            "text": "\u2028",
            "logprobs": {"token_logprobs": [logprob for _, logprob in new]} if logprobs else None,
            "finish_reason": finish,
            "stop_reason": new[-1][0] if finish == "stop" and new[-1][0] != EOS else None,
            "prompt_token_ids": None if start else prompt,
            "token_ids": [token for token, _ in new],
        }
        return {"object": "text_completion", "model": self.card["id"], "choices": [choice]}


class SglangStandIn(StandIn):
    kind, path = "sglang", "/generate"
    incremental, matched = False, None

    def read(self, body):
        assert (body["stream"], body["return_logprob"]) == (True, True)
        return body["input_ids"], body["sampling_params"]["max_new_tokens"], body["sampling_params"]

    def fits(self, prompt, budget):
        return prompt < CONTEXT - 6 and prompt + budget < CONTEXT

    def event(self, prompt, tokens, start, finish, logprobs):
        listed = tokens[start:] if self.incremental else tokens
        details = {
            "stop": {"matched": self.matched or (tokens[-1][0] if tokens else None)},
            "length": {"length": len(tokens)},
            "abort": {"message": "Aborted", "status_code": None, "err_type": None},
        }
        meta = {
            "finish_reason": finish and {"type": finish, **details[finish]},
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
        }
        if logprobs:
            meta["output_token_logprobs"] = [[logprob, token, None] for token, logprob in listed]
            meta["output_token_logprobs_length"] = len(tokens)
        return {"text": "\u2028", "output_ids": [token for token, _ in listed], "meta_info": meta}


class IncrementalSglangStandIn(SglangStandIn):
    """As with --incremental-streaming-output."""

    incremental = True
