"""The server, through OpenAI's own client and through careless ones."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from chats import chat
from served import ANSWERS, serving, taught_model
from transformers import AutoModelForCausalLM

CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"
# With 256 bytes to choose from and one end token, this fresh model's greedy text never ends.
ENDLESS = "arch=llama,layers=1,heads=2,channels=32,context=100000,mlp=32"


@pytest.fixture(scope="module")
def server(kiln):
    with serving(kiln, taught_model(kiln), "--device", "cpu", "--batch", 4) as running:
        yield running


def client_of(server, key="any"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=server.url + "/v1", api_key=key, max_retries=0, http_client=direct
    )


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def await_load(server, count):
    deadline = time.monotonic() + 60
    while server.ask("/health")[1]["answers_in_progress"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_chat_is_answered_whole_or_streamed(client):
    name = client.models.list().data[0].id
    asked = {"model": name, **chat("Glaze?"), "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    choice = whole.choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", ANSWERS["Glaze?"])
    assert choice.finish_reason == "stop"
    assert whole.usage.completion_tokens == len(ANSWERS["Glaze?"].encode()) + 1
    spelled = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
    assert spelled.decode() == ANSWERS["Glaze?"] + "<|im_end|>"
    options = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options=options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == ANSWERS["Glaze?"]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "stop"
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_stop_text_is_never_sent(client):
    asked = {"model": "m", **chat("Clay?"), "temperature": 0, "stream": True}
    for stop, text in ((" STOP", "Red."), ([" STOPPED", "re.!"], ANSWERS["Clay?"])):
        chunks = client.chat.completions.create(**asked, stop=stop)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    *_, last = client.chat.completions.create(**asked, max_completion_tokens=2)
    assert last.choices[0].finish_reason == "length"


def test_echo_gives_transformers_log_probabilities(kiln, client):
    """An evaluation harness sends lists of ids. The long one is read in several parts."""
    prompts = torch.randint(256, (300,), generator=torch.Generator().manual_seed(0)).split(
        [290, 10]
    )
    asked = {"prompt": [ids.tolist() for ids in prompts], "echo": True, "logprobs": 1}
    answer = client.completions.create(model="m", **asked, max_tokens=1, temperature=0)
    model = AutoModelForCausalLM.from_pretrained(taught_model(kiln))
    for ids, choice in zip(prompts, answer.choices, strict=True):
        with torch.no_grad():
            logits = model(ids[None]).logits[0]
        rows = logits.double().log_softmax(-1)
        wanted = [*rows[:-1].gather(1, ids[1:, None]).flatten().tolist(), rows[-1].max().item()]
        first, *scores = choice.logprobs.token_logprobs
        # Each side rounds nine sums of up to 290 terms on the way to a logit.
        limit = 2 * 9 * 290**0.5 * 2**-24 * logits.abs().max().item()
        assert first is None
        assert scores == pytest.approx(wanted, abs=limit)
        likeliest = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert likeliest == pytest.approx(rows.max(-1).values.tolist(), abs=limit)
    echoed = client.completions.create(model="m", prompt="Blå", echo=True, max_tokens=0)
    assert echoed.choices[0].text == "Blå"


def test_each_seed_has_its_text_whatever_runs_beside_it(client):
    def texts(seed):
        asked = {"prompt": "x" * (1 + seed % 50), "temperature": 3, "seed": seed, "n": 2}
        return [choice.text for choice in client.completions.create(model="m", **asked).choices]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(texts, range(8)))
    assert together == [texts(seed) for seed in range(8)]
    assert len({text for pair in together for text in pair}) > 8


@pytest.mark.parametrize(
    ("route", "body", "status", "phrase"),
    [
        (CHAT, chat("a") | {"tools": [{"type": "function"}]}, 400, "tools would change"),
        (CHAT, chat("a") | {"response_format": {"type": "json_schema"}}, 400, "response_format"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "only text",
        ),
        (CHAT, {"messages": []}, 400, "empty"),
        (PLAIN, {"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        (PLAIN, {"prompt": "a", "stop": [""]}, 400, "stop text"),
        (PLAIN, {"prompt": [999]}, 400, "the id 999"),
        (PLAIN, {"prompt": "a" * 9000}, 400, "the context holds"),
        (PLAIN, b'{"prompt": ' + b"[" * 9999, 400, "nests"),
        (PLAIN, b"\xff", 400, "the request"),
        (PLAIN, b" " * (9 << 20), 413, "larger than"),
        ("/v1/embeddings", {}, 404, "no such route"),
    ],
    ids=range(12),
)
def test_a_bad_request_gets_openais_kind_of_error(server, route, body, status, phrase):
    found, answer = server.ask(route, body)
    assert (found, answer["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert phrase in answer["error"]["message"]


def test_a_key_is_checked_and_a_port_is_not_shared(kiln):
    with serving(kiln, ENDLESS, "--api-key", "glaze") as server:
        assert client_of(server, "glaze").completions.create(model="m", prompt="a").choices
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "glaz").models.list()
        assert server.ask(PLAIN, {"prompt": "a"})[0] == 401
        assert server.ask("/health")[0] == 200
        second = ["serve", "--model", ENDLESS, "--port", server.port]
        assert "cannot listen" in kiln.run(*second, status=2).stderr
        assert "is empty" in kiln.run(*second, "--api-key", "", status=2).stderr


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(kiln, stream):
    endless = {"prompt": "a", "max_tokens": 99999, "temperature": 0, "stream": stream}
    with serving(kiln, ENDLESS, "--batch", 1, "--queue", 1) as server:
        links = [server.send(PLAIN, endless) for _ in range(2)]
        await_load(server, 2)
        assert server.ask(PLAIN, {"prompt": "a"})[0] == 503
        for link in links:
            link.close()
        await_load(server, 0)
        assert server.ask(PLAIN, {"prompt": "a"})[0] == 200


def test_slow_clients_hold_up_nobody_and_sigterm_lets_answers_finish(kiln):
    with serving(kiln, ENDLESS) as server, contextlib.ExitStack() as stack:
        for _ in range(40):
            slow = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            slow.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        asked = {"prompt": "a", "max_tokens": 1500, "temperature": 0}
        response = stack.enter_context(contextlib.closing(server.send(PLAIN, asked))).getresponse()
        server.process.terminate()
        assert json.load(response)["usage"]["completion_tokens"] == 1500
        stack.close()
        assert server.process.wait(timeout=60) == 0


def test_a_request_that_never_ends_does_not_keep_the_server_alive(kiln):
    with (
        serving(kiln, ENDLESS) as server,
        socket.create_connection(("127.0.0.1", server.port)) as dripping,
    ):
        dripping.sendall(b"POST /v1/completions HTTP/1.1\r\nName: ")
        assert server.ask("/health")[0] == 200  # So the first connection has been taken too.
        server.process.terminate()
        deadline = time.monotonic() + 60
        while server.process.poll() is None:
            assert time.monotonic() < deadline
            with contextlib.suppress(ConnectionError):
                dripping.sendall(b"a")
            time.sleep(0.1)
