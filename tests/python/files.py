"""Small files that several tests read or write."""

import csv
import json
import struct

import numpy as np

ORDERS = [
    {"Mail": f"{n} {item}", "Ticket": json.dumps({"n": n, "of": item}, separators=(",", ":"))}
    for n, item in [(1, "cup"), (2, "jug"), (3, "pot"), (4, "urn")]
]
PAIRS = [
    {"prompt": f"{a},{b}=", "completion": "ab"[a % 2] * (b + 1)} for a in range(6) for b in range(5)
]
CHOICES = [
    {"prompt": each["prompt"], "chosen": each["completion"], "rejected": "?"} for each in PAIRS
]


def header(*words):
    return struct.pack("<256i", *words, *[0] * (256 - len(words)))


def write_shard(path, ids):
    path.write_bytes(header(20240520, 1, len(ids)) + np.asarray(ids, np.uint16).tobytes())
    return path


def read_shard(path):
    data = path.read_bytes()
    # The header's second half names the tokenizer.
    assert data[:512] == header(20240520, 1, (len(data) - 1024) // 2)[:512]
    return np.frombuffer(data, np.uint16, offset=1024).tolist()


def write_json_lines(path, objects):
    path.write_text("".join(json.dumps(item) + "\n" for item in objects))
    return path


def write_csv(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)
    return path


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics_of(run):
    return read_json_lines(run / "metrics.jsonl")


def hellaswag_file(examples):
    """llm.c's file, from (context, four endings, label) in ids."""
    records = []
    for index, (context, endings, label) in enumerate(examples):
        lists = [word for ids in (context, *endings) for word in (len(ids), *ids)]
        records.append([65535, 2 * (5 + len(lists)), index, label, 4, *lists])
    body = np.concatenate(records).astype(np.uint16).tobytes()
    return header(20240522, 1, len(records), max(record[1] for record in records)) + body
