"""Times `kiln tokenize` beside Hugging Face's tokenizers, on the same documents and cores."""

import json
import tempfile
import time
from pathlib import Path

from common import existing_file, output_of, parser_with_kiln
from tokenizers import Tokenizer

DOCUMENTS_AT_ONCE = 1000


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--data", type=existing_file, required=True, help="JSON Lines, with `text`")
    parser.add_argument("--tokenizer", type=existing_file, required=True, help="a tokenizer.json")
    args = parser.parse_args()

    # kiln's time is the whole command's. The peer's leaves out loading, parsing and writing.
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--tokenizer", args.tokenizer, "--out", Path(folder) / "out.bin", "--json"]
        start = time.perf_counter()
        tokens = json.loads(output_of(args.kiln, "tokenize", args.data, *flags))["tokens"]
        kiln_seconds = time.perf_counter() - start

    tokenizer = Tokenizer.from_file(str(args.tokenizer))
    tokenizer.encode_special_tokens = True
    texts = [json.loads(line)["text"] for line in args.data.read_bytes().splitlines()]
    peer_tokens = sum(1 for text in texts if text)
    start = time.perf_counter()
    for first in range(0, len(texts), DOCUMENTS_AT_ONCE):
        encodings = tokenizer.encode_batch_fast(texts[first : first + DOCUMENTS_AT_ONCE])
        peer_tokens += sum(map(len, encodings))
    peer_seconds = time.perf_counter() - start

    print(f"kiln: {tokens} tokens in {kiln_seconds:.2f} s")
    print(f"tokenizers: {peer_tokens} tokens in {peer_seconds:.2f} s")
    print(f"kiln is {peer_seconds / kiln_seconds:.1f}× as fast")


if __name__ == "__main__":
    main()
