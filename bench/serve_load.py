"""Loads `kiln serve` with clients on loopback, of which some leave early.

It reports the answers that were lost or wrong, the tokens a second, and the server's memory.
"""

import contextlib
import http.client
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import parser_with_kiln

PROMPTS = [list(range(1, 2 + 7 * i)) for i in range(8)]


def streamed(port: int, prompt: list[int], tokens: int, leaves: bool) -> tuple[str, int]:
    """The text and the count of its tokens, which is 0 unless the answer came whole."""
    asked = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
    body = json.dumps(asked | {"stream_options": {"include_usage": True}})
    text, count = "", 0
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST", "/v1/completions", body)
        with link.getresponse() as response:
            for line in response:
                if leaves:
                    break
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    text += "".join(choice["text"] for choice in event["choices"])
                    count = event.get("usage", {}).get("completion_tokens", 0)
    return text, count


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
    args = parser.parse_args()

    command = [args.kiln, "serve", "--model", args.model, "--tokenizer", args.tokenizer]
    command += ["--precision", args.precision]
    command += ["--port", "0", "--no-request-log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            port = int(server.stdout.readline().rpartition(":")[2])
            alone = [streamed(port, prompt, args.tokens, False) for prompt in PROMPTS]
            with ThreadPoolExecutor(args.clients) as pool:
                # The first step at each batch size is tuned and recorded, which is not timed.
                for i in range(args.clients):
                    pool.submit(streamed, port, PROMPTS[0], args.tokens - i % args.tokens, False)
            start = time.monotonic()

            def client(seed: int) -> Counter[str]:
                rng, counts = random.Random(seed), Counter[str]()
                while time.monotonic() < start + args.seconds:
                    which, leaves = rng.randrange(len(PROMPTS)), rng.random() < args.leaving
                    answer = streamed(port, PROMPTS[which], args.tokens, leaves)
                    counts["left early" if leaves else "whole" if answer[1] else "lost"] += 1
                    counts["unlike the answer alone"] += bool(answer[1]) and answer != alone[which]
                    counts["tokens"] += answer[1]
                return counts

            with ThreadPoolExecutor(args.clients) as pool:
                results = pool.map(client, range(args.clients))
                memory = []
                for _ in range(6):
                    time.sleep(args.seconds / 6)
                    memory.append(resident_mib(server.pid))
                counts = sum(results, Counter[str]())
            rate = counts.pop("tokens") / (time.monotonic() - start)
        finally:
            server.terminate()
    print(f"{dict(counts)}, {rate:.0f} tokens/s, MiB over time {memory}")
    sys.exit(int(counts["lost"] > 0))


if __name__ == "__main__":
    main()
