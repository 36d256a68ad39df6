"""Whom the server lets in, and what it outlasts. Every server here is the test's own."""

import contextlib
import json
import re
import resource
import select
import socket
import subprocess
import time
from pathlib import Path

import pytest
from served import ENDLESS, PLAIN, serving

SHORT = {"prompt": "a", "max_tokens": 2, "temperature": 0}  # A sampled answer may end sooner.
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def server(kiln):
    flags = ["--allow-origin", "HTTP://localhost:3000/", "https://app.example:443"]
    with serving(kiln, ENDLESS, *flags, "--allow-host", "llm.example") as running:
        yield running


def exchange(server, sent):
    """Sends raw bytes, and returns all that comes until the server closes the connection."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=8) as link:
        link.sendall(sent)
        received = b""
        with contextlib.suppress(ConnectionResetError):
            while part := link.recv(9999):
                received += part
        return received


def raw_post(body, headers="", version="1.1"):
    head = f"POST {PLAIN} HTTP/{version}\r\nContent-Length: {len(body)}\r\n{headers}"
    return f"{head}\r\n{body}".encode()


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) // 1024


@pytest.mark.parametrize(
    ("headers", "refusal"),
    [
        ({"Host": "LocalHost:1234"}, None),
        ({"Host": "[::1]:8000"}, None),
        ({"Host": "llm.example"}, None),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, None),
        ({"Origin": "https://app.example"}, None),
        ({"Host": "other.example"}, "--allow-host"),
        ({"Host": "127.0.0.1.other.example:8000"}, "--allow-host"),
        ({"Host": "localhost.other.example"}, "--allow-host"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "--allow-host"),
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, "--allow-origin"),
        ({"Origin": "http://localhost:3001"}, "--allow-origin"),
        ({"Origin": "null"}, "--allow-origin"),
        ({"Origin": "null", "Upgrade": "websocket", "Connection": "Upgrade"}, "--allow-origin"),
    ],
)
def test_a_foreign_host_or_origin_is_refused_on_every_route(server, headers, refusal):
    handshake = {"Sec-WebSocket-Key": "A" * 22 + "==", "Sec-WebSocket-Version": "13"}
    for route, body in ((PLAIN, SHORT), ("/v1/models", None), ("/health", None)):
        status, answer = server.ask(route, body, headers | handshake)
        assert status == (403 if refusal else 200)
        assert not refusal or refusal in answer["error"]["message"]


def test_only_an_allowed_page_gets_cors_headers(kiln):
    def preflight(origin):
        asked = {"Origin": origin, "Access-Control-Request-Headers": "authorization,x-any"}
        with contextlib.closing(server.send(PLAIN, None, asked, method="OPTIONS")) as link:
            return link.getresponse()

    with serving(kiln, ENDLESS, "--allow-origin", PAGE, "--api-key", "glaze") as server:
        allowed, foreign = preflight(PAGE), preflight("https://other.example")
        assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (204, PAGE)
        assert allowed.headers["Access-Control-Allow-Headers"] == "authorization,x-any"
        assert (foreign.status, foreign.headers["Access-Control-Allow-Origin"]) == (403, None)
        for key, stream, status in (("glaze", False, 200), ("glaze", True, 200), ("x", False, 401)):
            headers = {"Origin": PAGE, "Authorization": f"Bearer {key}"}
            with contextlib.closing(
                server.send(PLAIN, SHORT | {"stream": stream}, headers)
            ) as link:
                answer = link.getresponse()
            assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, PAGE)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--host", "0.0.0.0"], "--no-api-key"),
        (["--host", "::"], "--no-api-key"),
        (["--api-key", ""], "is empty"),
        (["--api-key", "glaze\r"], "control code"),
        (["--api-key", "a", "--no-api-key"], "excludes"),
        (["--allow-origin", "localhost:3000"], "a scheme"),
        (["--allow-origin", "http://a.example/chat"], "a scheme"),
    ],
)
def test_unsafe_or_useless_settings_are_refused_before_the_model_opens(kiln, flags, phrase):
    done = kiln.run("serve", "--model", "no/such/model", *flags, status=2)
    assert phrase in done.stderr


@pytest.mark.parametrize("choice", [["--api-key", "glaze"], ["--no-api-key"]])
def test_beyond_loopback_it_starts_once_the_user_has_chosen(kiln, choice):
    private = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*private, "true"], capture_output=True).returncode != 0:
        pytest.skip("cannot make a network namespace here")
    flags = ["serve", "--model", ENDLESS, "--device", "cpu", "--host", "0.0.0.0", *choice]
    with kiln.start(*flags, before=private) as process:
        line = process.stdout.readline()
        process.kill()
    assert line == "Listening on http://0.0.0.0:8000\n"


def test_a_key_is_checked_before_the_body_has_come(kiln):
    with serving(kiln, ENDLESS, "--api-key", "ab%41cd") as server:
        assert server.ask(PLAIN, SHORT, {"Authorization": "Bearer ab%41cd"})[0] == 200
        with socket.create_connection(("127.0.0.1", server.port), timeout=8) as link:
            link.sendall(f"POST {PLAIN} HTTP/1.1\r\nContent-Length: 999\r\n\r\n".encode())
            assert link.recv(99).startswith(b"HTTP/1.1 401")


def test_a_connection_serves_many_requests_but_none_after_an_error(server):
    with contextlib.closing(server.send(PLAIN, SHORT)) as link:
        first = link.sock
        link.getresponse().read()
        link.request("POST", PLAIN, json.dumps(SHORT))
        assert (link.getresponse().status, link.sock) == (200, first)
    # The body of a request with a bad header must not count as a request with no Origin.
    inner = raw_post(json.dumps(SHORT)).decode()
    for header in ("Origin: null\r\n", f"Origin: null\r\nLong: {'a' * 9000}\r\n", "A: b\r\n" * 101):
        statuses = re.findall(rb"HTTP/1.1 (\d)", exchange(server, raw_post(inner, header)))
        assert statuses == [b"4"]


@pytest.mark.parametrize("stream", [False, True])
def test_http_1_0_gets_no_chunks(server, stream):
    sent = raw_post(json.dumps(SHORT | {"stream": stream}), version="1.0")
    head, _, body = exchange(server, sent).partition(b"\r\n\r\n")
    assert b"chunked" not in head.lower()
    if stream:
        assert re.fullmatch(rb"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", body)
    else:
        assert json.loads(body)["usage"]["completion_tokens"] == 2


def test_a_refused_request_takes_no_memory_for_its_answers(kiln):
    with serving(kiln, ENDLESS, "--device", "cpu") as server:
        before = peak_mib(server)
        # A copy of this prompt for each answer would take 128 × 400,000 × 4 bytes, or 195 MiB.
        status, answer = server.ask(PLAIN, {"prompt": [1] * 400_000, "n": 128})
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert server.ask("/health", b" " * (60 << 20), method="GET")[0] == 200
        assert server.ask(PLAIN, (b" " * (1 << 20) for _ in range(9)))[0] == 413
        assert peak_mib(server) - before < 195 / 2


def test_large_bodies_share_a_limit_that_small_ones_pass(server):
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", server.port)
        links = [stack.enter_context(socket.create_connection(address)) for _ in range(9)]
        for link in links:
            link.sendall(raw_post(" " * (8 << 20))[:-1])
        assert select.select(links, [], [], 8)[0][0].recv(99).startswith(b"HTTP/1.1 503")
        assert server.ask(PLAIN, SHORT)[0] == 200
    deadline = time.monotonic() + 8
    while server.ask(PLAIN, json.dumps(SHORT).ljust(8 << 20).encode())[0] != 200:
        assert time.monotonic() < deadline


@pytest.mark.heavy  # The sanitizers cannot run under a limit on the address space.
def test_a_connection_that_gets_no_thread_is_closed_and_the_answers_go_on(kiln):
    def limit_stacks():
        resource.setrlimit(resource.RLIMIT_STACK, (256 << 20, 256 << 20))

    flags = ["--device", "cpu"]
    with serving(kiln, ENDLESS, *flags, preexec_fn=limit_stacks) as server:
        running = server.send(PLAIN, {"prompt": "a", "max_tokens": 99999, "temperature": 0})
        server.await_load(1)
        # Each thread's stack is 256 MiB, so this leaves room for a few of them.
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        room = 1024 * int(re.search(r"VmSize:\s+(\d+)", status)[1]) + (1000 << 20)
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (room, room))
        with contextlib.ExitStack() as stack:
            address = ("127.0.0.1", server.port)
            links = [stack.enter_context(socket.create_connection(address, 8)) for _ in range(12)]
            assert links[-1].recv(1) == b""
        deadline = time.monotonic() + 60
        while True:
            assert time.monotonic() < deadline
            with contextlib.suppress(ConnectionError):
                assert server.ask("/health")[1]["answers_in_progress"] == 1
                break
        running.close()
