"""A corpus made from a folder's files, and whole training runs on it."""

import functools
import hashlib
import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from common import output_of

SEQ = 1024


@dataclass(frozen=True)
class Run:
    loss: float
    step_seconds: float
    command_seconds: float
    settings: str  # The run's config.toml.
    shape: str  # The model's config.json.


def distinct_texts(sources: Path, pattern: str) -> Iterator[str]:
    """In a seeded order, with copies left out so that none is both trained on and scored."""
    paths = sorted(path for path in sources.rglob(pattern) if path.is_file())
    random.Random(0).shuffle(paths)
    seen: set[str] = set()
    for path in paths:
        text = path.read_text(errors="replace")
        if text not in seen:
            seen.add(text)
            yield text


@dataclass(frozen=True)
class Corpus:
    kiln: Path
    folder: Path
    tokenizer: str
    val_tokens: int

    def fill(self, texts: Iterator[str], tokens_by_split: Mapping[str, int]) -> None:
        """Gives each split files of its own, until it has more than its tokens."""
        self.folder.mkdir(exist_ok=True)
        for split, wanted in tokens_by_split.items():
            found = 0
            for part in itertools.count():
                # Few tokenizers' tokens are under two bytes on average, so this rarely overshoots.
                found += self._add(texts, f"{split}-{part:02}", 2 * (wanted - found) + SEQ)
                if found > wanted:
                    break

    def _add(self, texts: Iterator[str], name: str, size: int) -> int:
        records = self.folder / f"{name}.jsonl"
        with records.open("w") as out:
            while out.tell() < size:
                text = next(texts, None)
                if text is None:
                    sys.exit(f"the sources ran out of text at {name}; ask for fewer tokens")
                out.write(json.dumps({"text": text}) + "\n")
        flags = ["--tokenizer", self.tokenizer, "--out", records.with_suffix(".bin"), "--json"]
        flags += ["--no-special-tokens"]  # Source code may quote one.
        return int(json.loads(output_of(self.kiln, "tokenize", records, *flags))["tokens"])

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the tokens, to be read only once the corpus is filled."""
        shards = sorted(self.folder.glob("*.bin"))
        return hashlib.sha256(b"".join(path.read_bytes() for path in shards)).hexdigest()[:12]

    def command(self, split: str, flags: Sequence[object]) -> list[object]:
        """Every run is scored on the same windows of the split, and only at its end."""
        words: list[object] = [self.kiln, "train", "--tokenizer", self.tokenizer, "--seq", SEQ]
        words += ["--data", self.folder / "train-*.bin", "--val", self.folder / f"{split}-*.bin"]
        words += ["--val-every", 0, "--val-tokens", self.val_tokens, "--sample-tokens", 0]
        return [*words, "--no-keep-best", *flags]

    def train(self, split: str, *flags: object) -> Run:
        with tempfile.TemporaryDirectory(dir=self.folder) as out:
            start = time.perf_counter()
            output_of(*self.command(split, flags), "--out", out)
            seconds = time.perf_counter() - start
            log = Path(out, "metrics.jsonl").read_text()
            settings = Path(out, "config.toml").read_text()
            shape = next(Path(out).glob("step_*/config.json")).read_text()
        lines = [json.loads(line) for line in log.splitlines()]
        in_steps = sum(line["ms"] for line in lines) / 1000
        run = Run(lines[-1]["val_loss"], in_steps, seconds, settings, shape)
        shown = " ".join(str(flag) for flag in flags)
        times = f"{in_steps:.1f} s, or {seconds:.1f} s from the start"
        print(f"{split} | {shown}: {run.loss:.4f} in {times}", flush=True)
        return run
