"""llama.cpp's server, as the judge of kiln's GGUF files."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import time
from pathlib import Path

import torch
from conftest import skip_unless_required

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PROGRAMS = Path(os.environ.get("KILN_LLAMA_CPP", CACHE / "kiln" / "llama.cpp" / "bin"))


def program(name):
    if not (PROGRAMS / name).exists():
        skip_unless_required("KILN_REQUIRE_LLAMA_CPP", f"{PROGRAMS} has no {name}")
    return PROGRAMS / name


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, route, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 120)) as link:
            link.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            answer = json.load(link.getresponse())
        if "error" in answer:
            raise ConnectionError(answer)
        return answer

    def ids(self, text):
        """With the start token that a prompt gets."""
        return self.ask("/tokenize", content=text, add_special=True)["tokens"]

    def chat_ids(self, messages):
        return self.ids(self.ask("/apply-template", messages=messages)["prompt"])


@contextlib.contextmanager
def serving(file, context=128, adapter=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(probe.getsockname()[1])
    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port"]
    command += [server.port, "--ctx-size", context, "--parallel", 1, "--threads", 1, "--no-warmup"]
    # Its cache and its fused attention would otherwise round to fp16.
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command += ["--lora", adapter] if adapter else []
    log = file.with_suffix(".log")
    with (
        log.open("w") as errors,
        subprocess.Popen([*map(str, command)], stdout=errors, stderr=errors) as process,
    ):
        try:
            while True:
                assert process.poll() is None, log.read_text(errors="replace")[-2000:]
                with contextlib.suppress(ConnectionError):
                    server.ask("/health")
                    break
                time.sleep(0.02)
            yield server
        finally:
            process.kill()


def next_token_error(server, model, ids):
    """The largest error in the log-probabilities of the 20 likeliest next tokens."""
    # The server answers only with whole characters. The bias does not enter these probabilities.
    answer = server.ask("/completion", prompt=ids, n_predict=1, n_probs=20, logit_bias=[[97, 99]])
    top = answer["completion_probabilities"][0]["top_logprobs"]
    with torch.no_grad():
        logits = model.eval()(torch.tensor([ids])).logits[0, -1]
    wanted = logits.double().log_softmax(-1)
    return max(abs(entry["logprob"] - wanted[entry["id"]]) for entry in top) / logits.std()
