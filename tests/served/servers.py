"""A small OpenAI-compatible server for the tests, which runs a real tiny model and can be given faults."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

#: Makes a chat model of the tiny one, which was taught on a prompt and its answer with nothing between them.
TEMPLATE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"


class FakeServer(ThreadingHTTPServer):
    """`respond(body)` returns a reply, or a status with its reply and headers. `requests` has all that it got."""

    def __init__(self, respond, models=("tiny",)):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.models, self.requests = respond, models, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client that has timed out has closed its connection."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers, None))
        self._send({"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers, body))
        self._send(self.server.respond(body))

    def _send(self, reply):
        status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json", "retry-after-ms": "1"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def reply(content, finish_reason="stop", **parts):
    return {"choices": [{"message": {"content": content, **parts}, "finish_reason": finish_reason}]}


@dataclass
class Writer:
    """Answers a request greedily with the model in `folder`, a token at a time."""

    folder: str
    template: str = TEMPLATE
    stops: bool = True
    #: The most tokens of a prompt that it reads, and of an answer that it writes.
    most_read: int = 1000
    most_written: int = 1000
    banned: str | None = None
    gives_log_probs: bool = False

    def __post_init__(self):
        self.model = AutoModelForCausalLM.from_pretrained(self.folder)
        self.tokenizer, self.lock = AutoTokenizer.from_pretrained(self.folder), threading.Lock()

    @torch.no_grad()
    def write(self, prompt, room):
        """Return the answer's tokens, and the log-probabilities at each."""
        ids, log_probs = [], []
        while len(ids) < min(room, self.most_written) and not (self.stops and ids[-1:] == [0]):
            log_probs.append(self.model(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1))
            first, second = log_probs[-1].topk(2).indices.tolist()
            ids.append(second if self.tokenizer.decode(first) == self.banned else first)
        return ids, torch.stack(log_probs)

    def __call__(self, body):
        if body.get("logprobs") and not self.gives_log_probs:
            return 400, {"error": "logprobs are not supported"}, {}
        with self.lock:
            text = body.get("prompt") or self.tokenizer.apply_chat_template(
                body["messages"], chat_template=self.template, tokenize=False
            )
            prompt = self.tokenizer.encode(text)[-self.most_read :]
            ids, log_probs = self.write(prompt, body["max_tokens"])
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            tokens, (values, top) = [self.tokenizer.decode(id_) for id_ in ids], log_probs.topk(20)
            listed = [
                dict(zip(map(self.tokenizer.decode, own), row, strict=True))
                for own, row in zip(top.tolist(), values.tolist(), strict=True)
            ]
        choice = {"text": text, "logprobs": {"tokens": tokens, "top_logprobs": listed}}
        if "messages" in body:
            entries = [
                {"token": token, "top_logprobs": [{"token": one, "logprob": value} for one, value in own.items()]}
                for token, own in zip(tokens, listed, strict=True)
            ]
            choice = {"message": {"content": text}, "logprobs": {"content": entries}}
        choice["finish_reason"] = "stop" if self.stops and ids[-1] == 0 else "length"
        choice["logprobs"] = choice["logprobs"] if self.gives_log_probs else None
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}}


@contextmanager
def transformers_serve(model):
    """Run the real server, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_listening(port):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
