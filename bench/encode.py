"""Times `kiln tokenize` beside Hugging Face's tokenizers, in CPU seconds on one thread each."""

import json
import os
import resource
import tempfile
import time
from pathlib import Path

from common import existing_file, output_of, parser_with_kiln
from tokenizers import Tokenizer

DOCUMENTS_AT_ONCE = 1000


def run_kiln(*command: object) -> tuple[str, float]:
    """The command's output, and its user and system time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = output_of(*command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return output, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def count_tokens(tokenizer: Tokenizer, texts: list[str]) -> int:
    tokenizer.encode_special_tokens = True
    tokens = 0
    for first in range(0, len(texts), DOCUMENTS_AT_ONCE):
        batch = texts[first : first + DOCUMENTS_AT_ONCE]
        tokens += sum(map(len, tokenizer.encode_batch_fast(batch, add_special_tokens=False)))
    return tokens


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--data", type=existing_file, required=True, help="JSON Lines, with `text`")
    parser.add_argument("--tokenizer", type=existing_file, required=True, help="a tokenizer.json")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    texts = [json.loads(line)["text"] for line in args.data.read_bytes().splitlines()]

    # kiln's time is the whole command's. The peer's leaves out loading, parsing and writing.
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--tokenizer", args.tokenizer, "--out", Path(folder) / "out.bin", "--json"]
        output, kiln_seconds = run_kiln(args.kiln, "tokenize", args.data, *flags)

    tokenizer = Tokenizer.from_file(str(args.tokenizer))
    start = time.process_time()
    peer_tokens = count_tokens(tokenizer, texts)
    peer_seconds = time.process_time() - start

    print(f"kiln: {json.loads(output)['tokens']} tokens in {kiln_seconds:.2f} s")
    print(f"tokenizers: {peer_tokens} tokens in {peer_seconds:.2f} s")
    print(f"kiln's count includes the one or two tokens around each of {len(texts)} documents")
    print(f"kiln is {peer_seconds / kiln_seconds:.1f}× as fast")


if __name__ == "__main__":
    main()
