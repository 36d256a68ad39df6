"""One epoch of LoRA on packed chats, from the command's start to the saved adapter, beside TRL.

The chats are cut from a text. Their lengths are log-normal, with a median of about 300 tokens.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import existing_file, output_of, parser_with_kiln
from transformers import AutoTokenizer

SEQ = 2048
ROWS = 4


def write_chats(model: Path, text: str, count: int, path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    rng = random.Random(0)
    lengths = []
    with path.open("w") as out:
        for _ in range(count):
            size = min(int(rng.lognormvariate(6.75, 0.7)), 2 * SEQ)  # In characters.
            first = rng.randrange(len(text) - size)
            turns = text[first : first + size // 3], text[first + size // 3 : first + size]
            roles = zip(("user", "assistant"), turns, strict=True)
            messages = [{"role": role, "content": content} for role, content in roles]
            rendered = tokenizer.apply_chat_template(messages, tokenize=False)
            lengths.append(len(tokenizer.encode(str(rendered))))
            out.write(json.dumps({"messages": messages}) + "\n")
    print(f"{count} chats, {sum(lengths)} tokens, median {statistics.median(lengths):.0f}")


def seconds_of(*command: object) -> float:
    start = time.monotonic()
    output_of(*command)
    return time.monotonic() - start


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a folder with a chat template")
    parser.add_argument("--text", type=existing_file, required=True)
    parser.add_argument("--chats", type=int, default=2000)
    parser.add_argument("--attention", nargs="+", default=["sdpa", "flex_attention"], help="TRL's")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        chats = Path(name, "chats.jsonl")
        write_chats(args.model, args.text.read_text(), args.chats, chats)
        flags = ["--model", args.model, "--data", chats, "--lora", 16, "--batch", ROWS]
        flags += ["--seq", SEQ]
        # kiln would otherwise hold some chats out of the epoch.
        once = ["--epochs", 1, "--val", "none"]
        ours = seconds_of(args.kiln, "train", *flags, *once, "--out", Path(name, "kiln"))
        print(f"kiln: {ours:.1f} s", flush=True)
        for attention in args.attention:
            peer = [sys.executable, Path(__file__).with_name("trl_epoch.py"), *flags]
            theirs = seconds_of(*peer, "--attention", attention, "--out", Path(name, attention))
            print(f"TRL with {attention}: {theirs:.1f} s, {theirs / ours:.2f}× as long", flush=True)


if __name__ == "__main__":
    main()
