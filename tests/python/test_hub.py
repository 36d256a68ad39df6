"""Downloads, against a hub on loopback that fails on request."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import oracle
import pytest
from files import read_shard
from huggingface_hub import try_to_load_from_cache
from tokenizer_families import family_json

COMMIT = "c" * 40
WEIGHTS = "model.safetensors"
WORDS = Path(__file__).parents[1] / "fixtures" / "words.txt"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_args):
        pass

    def do_HEAD(self):
        hub, name = self.server, self.path.rsplit("/", 1)[-1]
        hub.requests.append((self.command, name, self.headers))
        fault = hub.faults.pop(0) if hub.faults and (self.command, name) == hub.faulty else None
        hub.paths.append(self.path)
        if self.headers["Authorization"] == "Bearer expired":
            return self.reply(401, {"Content-Length": 0})
        files = hub.adapter if self.path.startswith("/potter/adapter/") else hub.files
        if isinstance(fault, tuple):
            return self.reply(fault[0], fault[1] | {"Content-Length": 0})
        if isinstance(fault, int) or name not in files:
            return self.reply(fault or 404, {"Content-Length": 0})
        data = files[name]
        facts = {"X-Repo-Commit": hub.commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if hub.store and name == WEIGHTS:
            linked = {"X-Linked-Size": len(data), "X-Linked-Etag": facts["ETag"]}
            moved = {"Location": f"{hub.store.url}/{name}", "Content-Length": 0}
            return self.reply(302, facts | linked | moved)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.knows_ranges else 0
        if start:
            facts["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        body = {"short": data[start:-1], "long": data[start:] + b"!"}.get(fault, data[start:])
        self.reply(206 if start else 200, facts | {"Content-Length": len(body)})
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        return None

    do_GET = do_HEAD  # noqa: N815

    def reply(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.requests, self.paths, self.faults, self.faulty = [], [], [], ("GET", WEIGHTS)
        self.commit, self.store, self.knows_ranges, self.adapter = COMMIT, None, True, {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_args):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def model():
    return oracle.make_model(2, 2, 32, 16, 331)


@pytest.fixture
def hub(model, tmp_path):
    model.save_pretrained(tmp_path / "served")
    with Hub(tmp_path / "served") as server:
        yield server


@pytest.fixture
def env(hub, tmp_path):
    place = {"HF_ENDPOINT": hub.url + "/", "HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": ""}
    return place | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}


@pytest.fixture
def fetch(kiln, env, model, tmp_path):
    """Converts the hub's model, which has to download it, and checks the result."""

    def run(status=0, spec="potter/tiny", **variables):
        out = tmp_path / "out.bin"
        flags = ["--model", spec, "--to", "llmc-fp32", "--out", out]
        done = kiln.run("convert", *flags, env=env | variables, status=status, cwd=tmp_path)
        if status == 0:
            assert out.read_bytes() == oracle.llmc_model(model, 3)
            out.unlink()
        return done.stderr

    return run


def test_the_cache_is_hugging_faces_and_serves_offline(fetch, hub, tmp_path):
    assert "HF_HUB_OFFLINE is set" in fetch(2, HF_HUB_OFFLINE="1")
    assert not hub.requests
    fetch()
    cached = try_to_load_from_cache("potter/tiny", WEIGHTS, cache_dir=tmp_path / "home" / "hub")
    assert cached.endswith(f"snapshots/{COMMIT}/{WEIGHTS}")
    hub.requests.clear()
    fetch(HF_HUB_OFFLINE="1")
    fetch()
    assert not hub.requests


def test_weights_in_several_files(fetch, hub, model, tmp_path):
    model.save_pretrained(tmp_path / "split", max_shard_size="50KB")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "split").iterdir()}
    assert WEIGHTS not in hub.files
    fetch()


def test_the_token_goes_to_the_hub_alone(fetch, hub, tmp_path):
    with Hub(tmp_path / "served") as hub.store:
        fetch(HF_TOKEN="secret")
    assert {headers["Authorization"] for *_, headers in hub.requests} == {"Bearer secret"}
    assert [headers["Authorization"] for *_, headers in hub.store.requests] == [None]


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(fetch, hub, knows_ranges):
    hub.faults, hub.knows_ranges = ["cut", 503, "short"], knows_ranges
    assert fetch().count("trying again") == 3
    assert hub.requests[-1][2]["Range"] == f"bytes={len(hub.files[WEIGHTS]) - 1}-"


@pytest.mark.parametrize(
    ("faults", "phrase"),
    [(["cut"] + [503] * 4, "cannot download"), (["long"], "more than its"), ([403], "status 403")],
)
def test_a_failed_download_leaves_nothing_that_looks_whole(fetch, hub, tmp_path, faults, phrase):
    hub.faults = list(faults)
    assert phrase in fetch(1)
    left = [path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file()]
    # The empty file notes that the model has no adapter.
    assert set(left) == {hub.files["config.json"], COMMIT.encode(), b""}
    fetch()


def test_progress_resets_the_count_of_retries(fetch, hub):
    hub.faults = ["cut"] * 7
    assert fetch().count("trying again") == 7


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_busy_hub_gets_the_time_that_it_asks_for(fetch, hub, header):
    hub.faults = [(429, {"Retry-After": 3600})]
    assert "come back in 3600 s" in fetch(1)
    hub.faults = [(429, header)]
    start = time.monotonic()
    assert "trying again in 1 s" in fetch()
    assert time.monotonic() - start >= 1


def test_variables_mean_what_they_do_to_hugging_faces_client(fetch, hub, tmp_path):
    home = {"HOME": str(tmp_path / "my home"), "HF_HOME": "~/h f"}
    (tmp_path / "key").write_text("from-file\n")
    for variables, cache, sent in [
        ({"HF_TOKEN_PATH": "~/../key"}, "my home/h f/hub", "Bearer from-file"),
        ({"HUGGINGFACE_HUB_CACHE": "$HOME/old", "HF_TOKEN": "a\n"}, "my home/old", "Bearer a"),
        (
            {"HF_HUB_CACHE": "new", "HF_TOKEN": "a", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"},
            "new",
            None,
        ),
    ]:
        (tmp_path / "my home").mkdir(exist_ok=True)
        hub.requests.clear()
        fetch(**home | variables)
        assert try_to_load_from_cache("potter/tiny", WEIGHTS, cache_dir=tmp_path / cache)
        assert {headers["Authorization"] for *_, headers in hub.requests} == {sent}
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", "d" * 40])
def test_a_revision_is_cached_apart_from_main(fetch, hub, tmp_path, revision):
    hub.commit = "d" * 40
    fetch(spec=f"potter/tiny@{revision}")
    assert hub.paths[0] == f"/potter/tiny/resolve/{revision.replace('/', '%2F')}/config.json"
    cache = tmp_path / "home" / "hub"
    assert try_to_load_from_cache("potter/tiny", WEIGHTS, cache_dir=cache, revision=revision)
    fetch(spec=f"potter/tiny@{revision}", HF_HUB_OFFLINE="1")
    assert "HF_HUB_OFFLINE is set" in fetch(2, HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("spec", ["potter/tiny", "potter/tiny@v1"])
def test_an_adapter_pins_its_bases_commit(kiln, hub, env, tmp_path, spec):
    train = ["train", "--model", spec, "--tokenizer", "bytes", "--data", WORDS, "--lora", 2]
    train += ["--out", tmp_path / "run", "--resume"]
    result = kiln.json(*train, "--steps", 1, env=env)
    config = json.loads((Path(result["model"]) / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("potter/tiny", COMMIT)
    # Another program follows the branch to a later commit.
    for ref in (tmp_path / "home").glob("hub/*/refs/*"):
        ref.write_text("e" * 40)
    offline = env | {"HF_HUB_OFFLINE": "1"}
    kiln.run("generate", "--model", tmp_path / "run", "--max-tokens", 1, env=offline)
    kiln.run(*train, "--steps", 2, env=offline)


@pytest.mark.parametrize("base", ["alone", "beside a model", "on that model"])
def test_an_adapter_on_the_hub_is_applied(kiln, hub, env, tmp_path, base):
    flags = ["--model", "potter/tiny", "--tokenizer", "bytes", "--data", WORDS, "--lora", 2]
    folder = Path(
        kiln.json("train", *flags, "--steps", 2, "--out", tmp_path / "r", env=env)["model"]
    )
    hub.adapter = {path.name: path.read_bytes() for path in folder.iterdir()}
    del hub.adapter["adapter_base.json"]
    if base != "alone":
        hub.adapter |= hub.files
    if base == "on that model":
        config = hub.adapter["adapter_config.json"]
        hub.adapter["adapter_config.json"] = config.replace(b"potter/tiny", b"potter/adapter")

    def loss(*model, **variables):
        return kiln.json("eval", "--model", *model, "--data", WORDS, env=env | variables)["loss"]

    assert loss("potter/adapter") == loss(folder) != loss("potter/tiny", "--tokenizer", "bytes")
    assert loss("potter/adapter", HF_HUB_OFFLINE="1") == loss(folder)


def test_an_expired_token_does_not_close_a_public_model(fetch, hub):
    hub.faulty, hub.faults = ("HEAD", "config.json"), [None, (401, {"X-Error-Code": "GatedRepo"})]
    assert "has expired" in fetch(2, HF_TOKEN="expired")
    assert "hf auth login" in fetch(HF_TOKEN="expired")


@pytest.mark.parametrize("offline", ["0", "1"])
def test_gpt2s_tokenizer_is_never_replaced_by_another(kiln, hub, env, tmp_path, offline):
    hub.faulty, hub.faults = ("HEAD", "tokenizer.json"), [503] * 5
    flags = ["--model", "k2", "--data", WORDS, "--steps", 1, "--out", tmp_path / "run"]
    done = kiln.run("train", *flags, env=env | {"HF_HUB_OFFLINE": offline}, status=1 + int(offline))
    assert "--tokenizer" in done.stderr
    assert len(hub.requests) == (0 if offline == "1" else 5)
    assert not (tmp_path / "run").exists()


def test_a_gated_model_and_a_wrong_revision_are_explained(fetch, hub):
    hub.faulty = ("HEAD", "config.json")
    hub.faults = [(401, {"X-Error-Code": "GatedRepo"}), (404, {"X-Error-Code": "RevisionNotFound"})]
    assert f"gated: accept its terms at {hub.url}/potter/tiny" in fetch(2)
    assert "no branch, tag or commit v9" in fetch(2, spec="potter/tiny@v9")


def test_refusals_and_odd_answers_are_named(fetch, hub, tmp_path):
    hub.faults, hub.faulty = [401], ("HEAD", "config.json")
    assert "HF_TOKEN" in fetch(2)
    hub.commit = "../../escape"
    assert "does not give its size and commit" in fetch(1)
    assert not (tmp_path / "home").exists()
    hub.commit = COMMIT
    del hub.files[WEIGHTS]
    assert "only safetensors" in fetch(2)


@pytest.fixture
def first_id(kiln, hub, env, tmp_path):
    """Tokenizes with the hub's tokenizer, whose config makes <think>, id 901, the end token."""
    hub.files["tokenizer.json"] = family_json("qwen").encode()
    hub.files["tokenizer_config.json"] = b'{"eos_token": "<think>"}'

    def run(status=0, **variables):
        out = tmp_path / "out.bin"
        out.unlink(missing_ok=True)
        flags = ["--tokenizer", "potter/tiny", "--out", out]
        done = kiln.run("tokenize", WORDS, *flags, env=env | variables, status=status)
        return (read_shard(out)[0] if status == 0 else None), done.stderr

    return run


def test_a_tokenizer_brings_its_config_and_asks_once_for_what_is_absent(first_id, hub, tmp_path):
    assert first_id() == (901, "")
    cache = tmp_path / "home" / "hub"
    absent = try_to_load_from_cache("potter/tiny", "added_tokens.json", cache_dir=cache)
    assert absent is not None
    assert not isinstance(absent, str)
    hub.requests.clear()
    assert first_id() == (901, "")
    assert not hub.requests


def test_a_cached_tokenizer_never_serves_without_its_config(first_id, hub):
    hub.faults, hub.faulty = [403, 403, 503], ("GET", "tokenizer_config.json")
    for _ in range(2):
        assert "cannot download tokenizer_config.json" in first_id(1)[1]
    assert "no tokenizer_config.json" in first_id(2, HF_HUB_OFFLINE="1")[1]
    assert first_id()[0] == 901


def test_the_list_that_hf_download_leaves_says_what_is_absent(first_id, hub, tmp_path):
    first_id()
    repo = tmp_path / "home" / "hub" / "models--potter--tiny"
    shutil.rmtree(repo / ".no_exist")
    assert f"the folder {repo}/snapshots/{COMMIT}" in first_id(2, HF_HUB_OFFLINE="1")[1]
    (repo / "trees").mkdir()
    tree = {"format_version": 1, "files": {name: {} for name in hub.files}}
    (repo / "trees" / f"{COMMIT}.json").write_text(json.dumps(tree))
    assert first_id(HF_HUB_OFFLINE="1") == (901, "")


def test_further_chat_templates_are_listed_once_and_cached(first_id, hub, tmp_path):
    name = "additional_chat_templates/tools.jinja"
    hub.files |= {"chat_template.jinja": b"a", "tools.jinja": b"b"}
    hub.files["additional_chat_templates"] = json.dumps([{"path": name}]).encode()
    assert first_id() == (901, "")
    cached = try_to_load_from_cache("potter/tiny", name, cache_dir=tmp_path / "home" / "hub")
    assert Path(cached).is_symlink()
    assert Path(cached).read_bytes() == b"b"
    hub.requests.clear()
    first_id()
    assert not hub.requests
