"""The server, through OpenAI's own client and through careless ones."""

import contextlib
import select
import socket
import time

import openai
import pytest
from chats import TOOLS, chat
from served import ANSWERS, CHAT, ENDLESS, PLAIN, serving, taught_model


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


def test_a_template_without_calls_answers_in_text(client):
    """Open WebUI attaches its own functions to every chat."""
    for choice in ({}, {"tool_choice": "auto"}, {"tool_choice": "none"}):
        asked = {"model": "m", **chat("Fire?"), "temperature": 0, "tools": TOOLS, **choice}
        assert client.chat.completions.create(**asked).choices[0].message.content == "At dawn."


def test_clients_recognise_the_model_and_a_prompt_that_is_too_long(client):
    (listed,) = client.models.list().data
    assert "/" in listed.id
    assert client.models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is") as e:
        client.chat.completions.create(model="m", **chat("a" * listed.max_model_len))
    assert e.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "body", "status", "phrase"),
    [
        (CHAT, chat("a") | {"tools": TOOLS, "tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, chat("a") | {"n": 30, "logprobs": True, "top_logprobs": 20}, 400, "max_tokens"),
        (CHAT, chat("a") | {"response_format": {"type": "json_schema"}}, 400, "response_format"),
        (PLAIN, {"prompt": "a", "logit_bias": {"99999": 1}}, 400, "the vocabulary ends at"),
        (PLAIN, {"prompt": "a", "logit_bias": {"7a": 1}}, 400, "expected a token's id"),
        (PLAIN, {"prompt": "a", "logit_bias": {"-1": 1}}, 400, "expected a token's id"),
        (PLAIN, {"prompt": "a", "logit_bias": {"7": 101}}, 400, "from -100 to 100"),
        (PLAIN, {"prompt": "a", "logit_bias": [[7, 1]]}, 400, "expected an object"),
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
    ids=range(18),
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


@pytest.mark.parametrize("stream", [False, True])
def test_slow_clients_hold_up_nobody_and_sigterm_lets_answers_finish(kiln, stream):
    with serving(kiln, ENDLESS) as server, contextlib.ExitStack() as stack:
        for _ in range(40):
            slow = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            slow.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        asked = {"prompt": "a", "max_tokens": 1500, "temperature": 0, "stream": stream}
        asked["stream_options"] = {"include_usage": True}
        link = stack.enter_context(contextlib.closing(server.send(PLAIN, asked)))
        # The answer may have ended before /health could show it, and then it is there to be read.
        while not server.ask("/health")[1]["answers_in_progress"]:
            if select.select([link.sock], [], [], 0.001)[0]:
                break
        server.process.terminate()
        assert b'"completion_tokens":1500' in link.getresponse().read()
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
