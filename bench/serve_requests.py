"""Times what applications ask of `kiln serve`, beside the plain request that each resembles."""

import contextlib
import http.client
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from common import parser_with_kiln, serving

Fields = dict[str, Any]
GREEDY: Fields = {"temperature": 0}
SAMPLED: Fields = {"temperature": 0.7, "top_p": 0.9}
EXTRAS: dict[str, tuple[Fields, Fields]] = {
    "log-probabilities": (GREEDY, {"logprobs": 1}),
    "a penalty": (SAMPLED, {"presence_penalty": 0.5}),
}


def random_ids(count: int) -> list[int]:
    return random.choices(range(100, 40000), k=count)


def tokens_of_answer(port: int, request: Fields) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST", "/v1/completions", json.dumps(request))
        return int(json.load(link.getresponse())["usage"]["completion_tokens"])


def tokens_a_second(port: int, clients: list[Fields], tokens: int) -> float:
    """The median of three rounds after one, in which each client asks once."""
    rates = []
    with ThreadPoolExecutor(len(clients)) as pool:
        for _ in range(4):
            requests = [own | {"prompt": random_ids(25), "max_tokens": tokens} for own in clients]
            start = time.perf_counter()
            made = sum(pool.map(tokens_of_answer, [port] * len(requests), requests))
            rates.append(made / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def milliseconds_of_reading(port: int, shared: list[int]) -> float:
    start = time.perf_counter()
    tokens_of_answer(port, {"prompt": shared + random_ids(20), "max_tokens": 1})
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokenizer", default="gpt2", help="with 40,000 tokens or more")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="in each answer")
    parser.add_argument("--prompt-tokens", type=int, default=8192, help="of the repeated prompt")
    args = parser.parse_args()
    flags = ["--model", args.model, "--tokenizer", args.tokenizer, "--port", 0, "--no-request-log"]
    with serving(args.kiln, *flags) as (port, _):
        for name, (plain, extra) in EXTRAS.items():
            for asking in (0, 1, args.clients):
                clients = [plain | extra] * asking + [plain] * (args.clients - asking)
                rate = tokens_a_second(port, clients, args.tokens)
                print(f"{asking} ask for {name}: {rate:.0f} tokens/s", flush=True)
        prompts = [random_ids(args.prompt_tokens) for _ in range(4)]
        times = [[milliseconds_of_reading(port, ids) for _ in range(2)] for ids in prompts]
        first, again = map(statistics.median, zip(*times[1:], strict=True))
        print(f"The long prompt: {first:.1f} ms, and {again:.1f} ms when it comes again")


if __name__ == "__main__":
    main()
