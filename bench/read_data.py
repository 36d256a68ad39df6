"""Measures the CPU time and the peak memory of `kiln tokenize` on the same text in each format."""

import csv
import gzip
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from common import existing_file, parser_with_kiln

DOCUMENT_CHARACTERS = 4000

# The documents of about a megabyte, and how many times to repeat them.
Writer = Callable[[Path, list[str], int], None]


def write_repeated(
    path: Path, block: bytes, times: int, head: bytes = b"", tail: bytes = b""
) -> None:
    with path.open("wb") as file:
        file.writelines(itertools.chain([head], itertools.repeat(block, times), [tail]))


def json_lines(documents: list[str]) -> Iterator[str]:
    return (json.dumps({"id": index, "text": text}) for index, text in enumerate(documents))


def write_text(path: Path, documents: list[str], times: int) -> None:
    write_repeated(path, "".join(documents).encode(), times)


def write_lines(path: Path, documents: list[str], times: int) -> None:
    block = "".join(line + "\n" for line in json_lines(documents)).encode()
    write_repeated(path, gzip.compress(block) if path.suffix == ".gz" else block, times)


def write_array(path: Path, documents: list[str], times: int) -> None:
    block = "".join(line + "," for line in json_lines(documents)).encode()
    write_repeated(path, block, times, b"[", b'{"text": ""}]')


def write_separated(path: Path, documents: list[str], times: int) -> None:
    separator = "\t" if path.suffix == ".tsv" else ","
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(enumerate(documents))
    write_repeated(path, path.read_bytes(), times, f"id{separator}text\n".encode())


def write_table(path: Path, documents: list[str], times: int) -> None:
    block = pa.table({"id": range(len(documents)), "text": documents})
    table = pa.concat_tables([block] * times)
    if path.suffix == ".parquet":
        # One row group is the hardest case for memory. A dictionary would store each text once.
        pq.write_table(table, path, row_group_size=len(table), use_dictionary=False)
        return
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS: dict[str, Writer] = {
    "txt": write_text,
    "jsonl": write_lines,
    "jsonl.gz": write_lines,
    "json": write_array,
    "csv": write_separated,
    "tsv": write_separated,
    "parquet": write_table,
    "arrow": write_table,
}


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--text", type=existing_file, required=True, help="it is repeated")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000], help="of text")
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--tokenizer", default="bytes")
    args = parser.parse_args()

    text = args.text.read_text()
    documents = [
        text[i : i + DOCUMENT_CHARACTERS] for i in range(0, len(text), DOCUMENT_CHARACTERS)
    ]
    print("format megabytes user_s system_s peak_MiB tokens")
    for name, megabytes in itertools.product(args.formats, args.megabytes):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"data.{name}"
            WRITERS[name](path, documents, max(1, round(megabytes * 1e6 / len(text.encode()))))
            command = ["/usr/bin/time", "--format", "%U %S %M", args.kiln, "tokenize", path]
            command += ["--tokenizer", args.tokenizer, "--out", Path(folder) / "out.bin", "--json"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr[-2000:])
        user, system, kibibytes = done.stderr.split()[-3:]
        tokens = json.loads(done.stdout)["tokens"]
        print(name, megabytes, user, system, int(kibibytes) // 1024, tokens, flush=True)


if __name__ == "__main__":
    main()
