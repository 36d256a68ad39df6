"""A small model that has learned a few chats, and a kiln server on loopback."""

import contextlib
import functools
import http.client
import json
import tempfile
import time
from pathlib import Path

from chats import chat
from files import write_json_lines

ANSWERS = {"Fire?": "At dawn.", "Glaze?": "Blå, or grön.", "Clay?": "Red. STOP here."}
SHAPE = "arch=llama,layers=2,heads=4,kv_heads=2,channels=64,context=8192,mlp=128"
# With 256 bytes to choose from and one end token, this fresh model's greedy text never ends.
ENDLESS = "arch=llama,layers=1,heads=2,channels=32,context=100000,mlp=32"
CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def taught_model(kiln):
    """Its last chat has two turns, of which the second depends on the first."""
    folder = Path(scratch().name)
    chats = [chat(*pair) for pair in ANSWERS.items()] + [chat("Fire?", "At dawn.", "Clay?", "Hot.")]
    flags = ["--data", write_json_lines(folder / "chats.jsonl", chats), "--out", folder / "run"]
    flags += ["--steps", 150, "--lr", 0.005, "--seq", 256, "--sample-tokens", 0, "--device", "cpu"]
    return Path(kiln.json("train", "--model", SHAPE, *flags, "--warmup", 7)["model"])


class Server:
    def __init__(self, process, log):
        self.process, self.log, line = process, log, process.stdout.readline()
        assert line.startswith("Listening on http://127.0.0.1:"), log.read_text()
        self.url, self.port = line.split()[-1], int(line.rpartition(":")[2])

    def send(self, route, body=None, headers=None, method=None):
        """Returns the connection, whose answer has yet to be read."""
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        text = json.dumps(body) if isinstance(body, dict) else body
        link.request(method or ("GET" if body is None else "POST"), route, text, headers or {})
        return link

    def ask(self, route, body=None, headers=None, method=None):
        with contextlib.closing(self.send(route, body, headers, method)) as link:
            response = link.getresponse()
            return response.status, json.load(response)

    def prompt_tokens(self, route, body):
        status, answer = self.ask(route, body | {"max_tokens": 1})
        assert status == 200, answer
        return answer["usage"]["prompt_tokens"]

    def await_load(self, count):
        deadline = time.monotonic() + 60
        while self.ask("/health")[1]["answers_in_progress"] != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextlib.contextmanager
def serving(kiln, model, *flags, **options):
    """The log goes to a file, since a pipe that no one reads would fill up."""
    command = ["serve", "--model", model, "--port", 0, *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        kiln.start(*command, stderr=log, **options) as process,
    ):
        try:
            yield Server(process, Path(log.name))
            process.terminate()
            assert process.wait(timeout=60) == 0, Path(log.name).read_text()
        finally:
            process.kill()
