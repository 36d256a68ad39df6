"""hf://datasets, against a hub on loopback that sends its lists two entries at a time."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import HfApi, try_to_load_from_cache

COMMIT = "d" * 40
SPEC = "hf://datasets/potter/orders"
SHARDS = ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"]
SPLIT_BY_NAME = ["README.md", ".gitattributes", *SHARDS, "data/test_sft-00000-of-00001.jsonl"]
CONFIGS = [
    {"config_name": "cups", "data_files": [{"split": "train", "path": "cups/**/*.jsonl"}]},
    {"config_name": "jugs", "data_files": [{"split": "hard", "path": ["a #1?.jsonl"]}]},
]
OF_CONFIGS = ["cups/a.jsonl", "cups/deep/b.jsonl", "a #1?.jsonl"]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_args):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.paths.append(self.path)
        route, headers, status = unquote(url.path), {}, 200
        name = route.removeprefix(f"/datasets/potter/orders/resolve/{COMMIT}/")
        if route == "/api/datasets/potter/orders/revision/main":
            body = {"id": "potter/orders", "sha": COMMIT, "cardData": {"configs": hub.configs}}
        elif route == f"/api/datasets/potter/orders/tree/{COMMIT}":
            entries = [{"type": "directory", "path": "data", "oid": "0"}]
            entries += [{"type": "file", "path": path, "size": 1, "oid": "1"} for path in hub.files]
            first = int(parse_qs(url.query).get("cursor", [0])[0])
            body = entries[first : first + 2]
            if first + 2 < len(entries):
                headers["Link"] = (
                    f'<{hub.url}{url.path}?recursive=true&cursor={first + 2}>; rel="next"'
                )
        elif name in hub.files:
            body = {"prompt": "Which?", "completion": name}
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(name.encode()).hexdigest()}
        else:
            status, headers, body = 401, {"X-Error-Code": hub.refusal}, {}
        data = json.dumps(body).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET  # noqa: N815


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.configs, server.paths, server.refusal = SPLIT_BY_NAME, [], [], ""
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def read(kiln, hub, tmp_path):
    """Returns the names of the files that kiln has read, or its message."""
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": ""}
    env |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}

    def run(spec, **variables):
        flags = ["--model", "layers=1,heads=1,channels=8,context=64", "--tokenizer", "bytes"]
        flags += ["--max-tokens", 1, "--prompts", spec]
        done = kiln.run("generate", *flags, env=env | variables, status=None)
        assert done.returncode in (0, 2), done.stderr
        lines = map(json.loads, done.stdout.splitlines())
        return done.stderr if done.returncode else [line["original_completion"] for line in lines]

    run.env = env
    return run


def test_the_train_split_is_read_from_all_pages_and_then_offline(kiln, read, hub, tmp_path):
    listed = HfApi(hub.url, token=False).list_repo_files(
        "potter/orders", repo_type="dataset", revision=COMMIT
    )
    assert listed == SPLIT_BY_NAME  # So the hub's own client understands these replies.
    assert "HF_HUB_OFFLINE is set" in read(SPEC, HF_HUB_OFFLINE="1")
    assert read(SPEC) == SHARDS
    assert try_to_load_from_cache(
        "potter/orders", SHARDS[1], tmp_path / "cache", repo_type="dataset"
    )
    hub.paths.clear()
    assert read(SPEC) == read(SPEC, HF_HUB_OFFLINE="1") == SHARDS
    assert not hub.paths
    flags = ["--model", "layers=1,heads=1,channels=8,context=64", "--tokenizer", "bytes"]
    plan = kiln.json(
        "train", *flags, "--data", SPEC, "--val", f"{SPEC}:test_sft", "--dry-run", env=read.env
    )
    assert (plan["examples"], plan["val_examples"]) == (2, 1)


@pytest.mark.parametrize(
    ("files", "configs", "ending", "wanted"),
    [
        (["b.jsonl", "a.jsonl", "a.csv", "notes.txt"], [], "", ["a.jsonl", "b.jsonl"]),
        (["train.jsonl", "dev.jsonl", "contest.jsonl"], [], ":validation", ["dev.jsonl"]),
        (["train.jsonl", "dev.jsonl", "contest.jsonl"], [], ":test", 'only "train", "validation"'),
        (SPLIT_BY_NAME, [], "@main/data/*1-of-00002*", SHARDS[1:]),
        (OF_CONFIGS, [], "/cups", OF_CONFIGS[:2]),
        (OF_CONFIGS, CONFIGS, "", 'has the configs "cups", "jugs"'),
        (OF_CONFIGS, CONFIGS, ":cups", OF_CONFIGS[:2]),
        (OF_CONFIGS, CONFIGS, ":jugs:hard", OF_CONFIGS[2:]),
        (OF_CONFIGS, [CONFIGS[0], CONFIGS[1] | {"default": True}], ":hard", OF_CONFIGS[2:]),
        (OF_CONFIGS, [{"data_files": "*.jsonl", "field": "rows"}], "", "the option field"),
        (OF_CONFIGS, [{"data_files": 7}], "", "the card of"),
        (["orders.py"], [], "", "does not run a data set's script"),
        (["a/../../../out.jsonl"], [], "/a/../../../out.jsonl", "not a plain file name"),
    ],
)
def test_the_files_follow_the_card_or_their_names(read, hub, files, configs, ending, wanted):
    hub.files, hub.configs = files, configs
    found = read(SPEC + ending)
    assert wanted in found if isinstance(wanted, str) else found == wanted


def test_a_closed_or_misnamed_data_set_gets_its_cure(read, hub):
    assert "expected hf://datasets/OWNER/NAME" in read("hf://potter/orders")
    assert "check the name" in read(SPEC + "s")
    hub.refusal = "GatedRepo"
    assert f"terms at {hub.url}/datasets/potter/orderss" in read(SPEC + "s")
