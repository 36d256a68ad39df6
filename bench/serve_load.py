"""Loads `kiln serve` with clients on loopback, of which some leave early.

It reports the answers that were lost or wrong, the tokens a second, and the server's memory.
"""

import argparse
import contextlib
import http.client
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import output_of, parser_with_kiln, serving

PROMPTS = [list(range(1, 2 + 7 * i)) for i in range(8)]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "penalty": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "logprobs": {"logprobs": 5},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "tool": {"tools": [TOOL], "tool_choice": "required"},
    "adapter": {"model": "tuned"},
}
# The least that a template needs for kiln to find its calls.
TEMPLATE = """{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls or [] -%}
<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor -%}
{{ tools | tojson if tools }}{{ "assistant: " if add_generation_prompt }}"""


def streamed(port: int, asked: dict[str, Any], leaves: bool = False) -> tuple[str, int]:
    """The text and the count of its tokens, which is 0 unless the answer came whole."""
    body = asked | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    route = "/v1/completions"
    if "tools" in body:
        route = "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": str(body.pop("prompt"))}]
    text, count = "", 0
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST", route, json.dumps(body))
        with link.getresponse() as response:
            for line in response:
                if leaves:
                    break
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    for choice in event.get("choices", []):
                        delta = choice.get("delta", {})
                        text += choice.get("text", "") + delta.get("content", "")
                        text += "".join(
                            str(call["function"]) for call in delta.get("tool_calls", [])
                        )
                    count = event.get("usage", {}).get("completion_tokens", 0)
    return text, count


def flags_for(args: argparse.Namespace, folder: Path) -> list[str]:
    """Makes what the kinds of request need: a chat template, and an adapter with a few steps."""
    model = ["--model", args.model, "--tokenizer", args.tokenizer]
    flags = [*model, "--precision", args.precision, "--port", "0", "--no-request-log"]
    if "tool" in args.ask:
        (folder / "template.jinja").write_text(TEMPLATE)
        flags += ["--chat-template", str(folder / "template.jinja")]
    if "adapter" in args.ask:
        training = ["--data", Path(__file__).parents[1] / "README.md", "--lora", 16, "--steps", 3]
        output_of(args.kiln, "train", *model, *training, "--seq", 128, "--out", folder / "run")
        flags += ["--adapter", f"tuned={folder / 'run'}"]
    return flags


def resident_mib(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) // 1024


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--model", default="arch=llama,layers=4,heads=4,channels=128,context=512")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--leaving", type=float, default=0.2, help="the share of requests")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--ask", nargs="+", choices=KINDS, default=[*KINDS], help="kinds to mix")
    args = parser.parse_args()

    common = {"model": args.model, "max_tokens": args.tokens}
    requests = [common | {"prompt": ids} | KINDS[kind] for ids in PROMPTS for kind in args.ask]
    scratch = tempfile.TemporaryDirectory()
    with serving(args.kiln, *flags_for(args, Path(scratch.name))) as (port, pid):
        alone = [streamed(port, request) for request in requests]
        assert all(count for _, count in alone), "the server refuses a kind of request"
        with ThreadPoolExecutor(args.clients) as pool:
            # The first step at each batch size is tuned and recorded, which is not timed.
            for i in range(args.clients):
                shorter = {"max_tokens": args.tokens - i % args.tokens}
                pool.submit(streamed, port, requests[i % len(args.ask)] | shorter)
        start = time.monotonic()

        def client(seed: int) -> Counter[str]:
            rng, counts = random.Random(seed), Counter[str]()
            while time.monotonic() < start + args.seconds:
                which, leaves = rng.randrange(len(requests)), rng.random() < args.leaving
                answer = streamed(port, requests[which], leaves)
                counts["left early" if leaves else "whole" if answer[1] else "lost"] += 1
                counts["unlike the answer alone"] += bool(answer[1]) and answer != alone[which]
                counts["tokens"] += answer[1]
            return counts

        with ThreadPoolExecutor(args.clients) as pool:
            results = pool.map(client, range(args.clients))
            memory = []
            for _ in range(6):
                time.sleep(args.seconds / 6)
                memory.append(resident_mib(pid))
            counts = sum(results, Counter[str]())
        rate = counts.pop("tokens") / (time.monotonic() - start)
    print(f"{dict(counts)}, {rate:.0f} tokens/s, MiB over time {memory}")
    sys.exit(int(counts["lost"] > 0))


if __name__ == "__main__":
    main()
