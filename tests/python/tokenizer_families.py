"""Small tokenizers, trained here and configured as each family's own files are."""

import functools
import json
import random
import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
QWEN3_5_PATTERN = QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"\s\p{L}", r"\s\p{L}\p{M}"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FAMILIES = ["gpt2", "smollm2", "llama3", "qwen", "qwen3_5", "llama2", "mistral", "gemma"]
PIECES = [
    *["'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'", "''", "’s", "the", "Kiln", "naïve"],
    *[" ", " ", " ", "  ", "\n", "\n\n", "\t", "\r", "\v", "\x1c", "\x85", "\xa0", "\u2003"],
    *["0", "1999", "½", "٣", "Ⅷ", "!", "...", ".\n", "_", "世界", "。", "ক", "e\u0301", "👩‍🔬"],
    *["\ufeff", "\u200b", "\u3000", "\u180e", "\u0958", "\u1100\u1161", "\u11a8", "\u212b", "▁"],
    *["<|endoftext|>", "<s>", "</s>", "<think>", "<|", "|>", "aaaa", "====", "\x7f", "<0x41>"],
]


def random_text(rng: random.Random, pieces: int, any_character: float = 0.2) -> str:
    """Pieces on which the patterns differ, among characters that every Unicode version has."""

    def piece() -> str:
        if rng.random() < any_character:
            character = chr(rng.randrange(1, rng.choice([0x80, 0x800, 0xD800, 0x20000])))
            if unicodedata.ucd_3_2_0.category(character) not in ("Cn", "Cs"):
                return character
        return rng.choice(PIECES)

    return "".join(piece() for _ in range(pieces))


def training_text() -> list[str]:
    words = (Path(__file__).parents[1] / "fixtures" / "words.txt").read_text().splitlines()
    rng = random.Random(0)
    texts = [random_text(rng, 40, 0) for _ in range(150)]
    # No real vocabulary has learned the spelling of a byte's token or of a special one.
    return words + [text.replace("<", "") for text in texts]


def trained(tokenizer: Tokenizer, special: list[str], **options: object) -> Tokenizer:
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, show_progress=False, **options
    )
    tokenizer.train_from_iterator(training_text(), trainer)
    return tokenizer


def start_with(tokenizer: Tokenizer, token: str) -> processors.PostProcessor:
    return processors.TemplateProcessing(
        f"{token} $A", f"{token} $A {token} $B", [(token, tokenizer.token_to_id(token))]
    )


def byte_level(family: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.ByteLevel()
    steps = [pre.ByteLevel(add_prefix_space=False, use_regex=family in ("gpt2", "smollm2"))]
    if family == "smollm2":
        steps.insert(0, pre.Digits(individual_digits=True))
    elif family != "gpt2":
        patterns = {"llama3": LLAMA3_PATTERN, "nemo": NEMO_PATTERN, "qwen3_5": QWEN3_5_PATTERN}
        patterns["o200k"] = (
            NEMO_PATTERN.replace(r"\p{M}]+|", r"\p{M}]+ENDING|")
            .replace(r"\p{M}]*|\p{N}", r"\p{M}]*ENDING|\p{N}{1,3}")
            .replace("ENDING", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
        )
        steps.insert(0, pre.Split(Regex(patterns.get(family, QWEN_PATTERN)), "isolated"))
    tokenizer.pre_tokenizer = steps[0] if family == "gpt2" else pre.Sequence(steps)
    if family == "smollm2":  # Like the real one, it has only the bytes of its training text.
        return trained(tokenizer, ["<|endoftext|>"])
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    trained(tokenizer, [], initial_alphabet=pre.ByteLevel.alphabet())
    if family not in ("llama3", "nemo"):
        tokenizer.add_special_tokens(["<|endoftext|>"])
        tokenizer.add_tokens(["<think>"] * family.startswith("qwen"))
        return tokenizer
    # Without these merges, only `ignore_merges` can reach the last tokens.
    file = json.loads(tokenizer.to_str())
    file["model"] |= {"ignore_merges": True, "merges": file["model"]["merges"][:-200]}
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_special_tokens(["<s>", "<|end_of_text|>", "<|eot_id|>"])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), start_with(tokenizer, "<s>")]
    )
    return tokenizer


def sentencepiece(family: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    # SentencePiece learns words and runs of spaces, though its files then split nothing.
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(Regex("▁+[^▁]*"), "isolated")
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    trained(tokenizer, ["<unk>", "<s>", "</s>", *byte_tokens], limit_alphabet=70)
    file = json.loads(tokenizer.to_str())
    file |= {"added_tokens": file["added_tokens"][:3], "normalizer": None, "pre_tokenizer": None}
    tokenizer = Tokenizer.from_str(json.dumps(file))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if family == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
        tokenizer.add_tokens(["\n\n"])
    else:
        steps.append(decoders.Strip(" ", left=1))
    if family == "llama2":
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(marks)
    elif family == "mistral":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = start_with(tokenizer, "<s>")
    return tokenizer


@functools.cache
def family_json(family: str) -> str:
    """The text of the family's tokenizer.json."""
    build = sentencepiece if family in ("llama2", "mistral", "gemma") else byte_level
    return str(build(family).to_str())


def write_family(folder: Path, family: str, **fields: object) -> Path:
    """Writes the family's tokenizer.json, with these fields in place of its own."""
    folder.mkdir(exist_ok=True)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(family_json(family)) | fields))
    return path


def ask(kiln: Any, tokenizer: Path, scratch: Path, **request: object) -> Any:
    """The answer of tests/tokenizer_probe.cpp, with what it wrote to stderr as `notices`."""
    probe = kiln.probe.with_name("kiln_tokenizer_probe")
    (scratch / "request.json").write_text(json.dumps(request, default=str))
    done = kiln.run(tokenizer, scratch / "request.json", program=probe)
    return json.loads(done.stdout) | {"notices": done.stderr}
