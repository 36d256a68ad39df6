"""The server's line for each request, and its metrics as Prometheus's own parser reads them."""

import contextlib
import re

from prometheus_client.parser import text_string_to_metric_families
from served import ENDLESS, PLAIN, serving

KEY = {"Authorization": "Bearer sesame"}
ASKED = {"prompt": "A secret. " * 7, "max_tokens": 5, "temperature": 0}


def metrics_of(server):
    with contextlib.closing(server.send("/metrics", headers=KEY)) as link:
        families = text_string_to_metric_families(link.getresponse().read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_each_request_is_counted_and_has_one_line(kiln):
    with serving(kiln, ENDLESS, "--device", "cpu", "--api-key", "sesame") as server:
        assert server.ask("/metrics")[0] == 401
        assert server.ask("/a%0Ab%1B", headers=KEY)[0] == 404
        assert server.ask(PLAIN, ASKED, KEY)[0] == 200
        server.await_load(0)
        with contextlib.closing(server.send(PLAIN, ASKED | {"stream": True}, KEY)) as link:
            link.getresponse().read()
        server.await_load(0)
        found = metrics_of(server)
        endless = ASKED | {"stream": True, "max_tokens": 99000}
        with (
            contextlib.closing(server.send(PLAIN, endless, KEY)) as link,
            link.getresponse() as events,
        ):
            events.readline()
        server.await_load(0)
        log = server.log.read_text()

    wanted = {
        ("kiln_requests_total", "401"): 1,
        ("kiln_requests_total", "404"): 1,
        ("kiln_prompt_tokens_total",): 140,
        ("kiln_cached_tokens_total",): 64,
        ("kiln_completion_tokens_total",): 10,
        ("kiln_answers_in_progress",): 0,
        ("kiln_time_to_first_token_seconds_count",): 2,
        ("kiln_answer_duration_seconds_bucket", "250"): 2,
        ("kiln_answer_duration_seconds_bucket", "+Inf"): 2,
    }
    assert {key: found[key] for key in wanted} == wanted
    first_token = found["kiln_time_to_first_token_seconds_sum",]
    assert 0 < first_token <= found["kiln_answer_duration_seconds_sum",]

    lines = [re.sub(r"\d+\.\d+ s", "T", line) for line in log.splitlines()]
    assert {"GET /metrics 401 in T", r"GET /a\x0ab\x1b 404 in T"} <= set(lines)
    *whole, left = [line for line in lines if line.startswith("POST")]
    assert whole == [
        f"POST {PLAIN} 200 in T, 70 tokens in ({cached} cached), 5 out, the first after T"
        for cached in (0, 64)
    ]
    assert left.endswith(", cut short")
    assert "secret" not in log
    assert "sesame" not in log


def test_the_lines_can_be_turned_off(kiln):
    with serving(kiln, ENDLESS, "--device", "cpu", "--no-request-log") as server:
        assert server.ask(PLAIN, ASKED)[0] == 200
        server.await_load(0)
        assert "POST" not in server.log.read_text()
