"""Times `kiln train-tokenizer` beside Hugging Face's trainer, in CPU seconds on one thread each."""

import json
import os
import tempfile
import time

from common import existing_file, parser_with_kiln
from encode import count_tokens, run_kiln
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

SAMPLED_ONE_IN = 10


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--data", type=existing_file, required=True, help="JSON Lines, with `text`")
    parser.add_argument("--vocab", type=int, default=32768)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    texts = [json.loads(line)["text"] for line in args.data.read_bytes().splitlines()]

    with tempfile.TemporaryDirectory() as folder:
        flags = ["--vocab", args.vocab, "--out", folder]
        _, kiln_seconds = run_kiln(args.kiln, "train-tokenizer", args.data, *flags)
        mine = Tokenizer.from_file(f"{folder}/tokenizer.json")

    peer = Tokenizer(models.BPE())
    peer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(  # type: ignore[no-untyped-call, unused-ignore]
        vocab_size=args.vocab,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>"],
        show_progress=False,
    )
    start = time.process_time()
    peer.train_from_iterator(texts, trainer)
    peer_seconds = time.process_time() - start

    sample = texts[::SAMPLED_ONE_IN]
    print(f"kiln: {kiln_seconds:.2f} s; the sample has {count_tokens(mine, sample)} tokens")
    print(f"tokenizers: {peer_seconds:.2f} s; the sample has {count_tokens(peer, sample)} tokens")


if __name__ == "__main__":
    main()
