"""Records in each format, as programs and people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BUILD
from documents import read, refusal, write

TEXTS = ["plain", 'with, "quotes"; and\ttabs', "two\nlines", "Grüße 👋", '5" disk', "NaN", "[a]}\\"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
needs_arrow = pytest.mark.skipif(
    not (BUILD / "libkiln_arrow.so").exists(), reason="kiln was built without Arrow"
)


def table(above=(), header=("id", "text"), below=(), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([*above, header, *enumerate(TEXTS), *below])
    return out.getvalue()


def zipped(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return out.getvalue()


def tarred(name, text):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        info = tarfile.TarInfo(name)
        info.size = len(text.encode())
        archive.addfile(info, io.BytesIO(text.encode()))
    return out.getvalue()


SAVED = {
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "jq.json": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "array_with_no_extension": json.dumps(ROWS),
    "nan_with_no_extension": "".join(json.dumps({"x": float("nan")} | row) + "\n" for row in ROWS),
    "capitals.jsonl": LINES.replace('"text"', '"Text"'),
    "mac.jsonl": LINES.replace("\n", "\r"),
    "clean.csv": table(),
    "excel.csv": table(delimiter=";", header=("ID", "Text "), below=[("", "")]).encode("utf-8-sig"),
    "sep.csv": "sep=;\r\n" + table(delimiter=";"),
    "titled.csv": table(above=[("Text", ""), ("", "")]),
    "details.csv": table(above=[("Exported by", "me"), ()]),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "mac.csv": table(lineterminator="\n").replace("\n", "\r"),
    "sloppy.csv": table().replace('"5"" disk"', '5" disk').replace(",plain", ", plain "),
    "joined.csv": table().replace("3,Grüße", "\ufeffid,text\r\n\r\n3,Grüße"),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "pandas.tsv": table(delimiter="\t", header=("", "text")),
    "a.csv.xz": lzma.compress(table().encode()),
    "a.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "a.zip": zipped({"d/": "", "d/a.csv": table(), "__MACOSX/d/._a.csv": "\0"}),
    "a.tgz": tarred("a.csv", table()),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_same_documents(kiln, tmp_path, name):
    texts, notices = read(kiln, write(tmp_path, {name: SAVED[name]}))
    assert texts == TEXTS
    assert ("above it are left out" in notices) == (
        name in ("sep.csv", "titled.csv", "details.csv")
    )


def test_zstd_with_the_longest_window_is_read(kiln, tmp_path):
    zstandard = pytest.importorskip("zstandard")
    parameters = zstandard.ZstdCompressionParameters(window_log=31, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = stream.compress(LINES.encode()) + stream.flush()
    assert read(kiln, write(tmp_path, {"long.jsonl.zst": packed}))[0] == TEXTS


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.jsonl"])
def test_records_straddle_the_blocks_that_are_read(kiln, tmp_path, name):
    texts = [text * (1 + index % 97) for index, text in enumerate(TEXTS * 300)] + ["x" * 300000]
    with (tmp_path / name).open("w", newline="") as file:
        if name == "a.csv":
            csv.writer(file).writerows([("text",), *zip(texts)])
        elif name == "a.json":
            json.dump([{"text": text} for text in texts], file)
        else:
            file.writelines(json.dumps({"text": text}) + "\r\n" for text in texts)
    assert read(kiln, tmp_path / name)[0] == texts


def test_a_lone_column_keeps_its_commas(kiln, tmp_path):
    assert read(kiln, write(tmp_path, {"a.csv": "text\na, b; c\n"}))[0] == ["a, b; c"]


def test_a_table_with_no_known_column_is_refused(kiln, tmp_path):
    # The cell "text" must not pass for a header.
    content = "id;body;kind\n1;hello, you;text\n" + "2;world;code\n" * 3
    path = write(tmp_path, {"a.csv": content})
    with path.open() as lines:
        messages = [refusal(kiln, path), refusal(kiln, "-", stdin=lines)]
    for message in [*messages, refusal(kiln, path, "--text-field", "nobody")]:
        assert 'has the columns "id", "body", "kind"' in message
        assert all(flag in message for flag in ("--text-field", "--prompt-field", "--format text"))
    assert read(kiln, path, "--format", "text") == ([content], "")
    expected = (["hello, you", *["world"] * 3], 'kiln: fields not used: "id", "kind"\n')
    assert read(kiln, "--text-field", "body", path) == expected
    with path.open() as lines:
        assert read(kiln, "-", "--text-field", "body", stdin=lines) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"text": "a", "output": "b"}'), ("a.csv", "text,weight\na,0")],
)
def test_text_beside_what_to_learn_needs_a_flag(kiln, tmp_path, name, content):
    path = write(tmp_path, {name: content})
    assert "--text-field text" in refusal(kiln, path)
    assert read(kiln, path, "--text-field", "text")[0] == ["a"]


def test_literal_quotes(kiln, tmp_path):
    path = write(tmp_path, {"a.tsv": 'text\tlabel\n"Go," she said\t1\n"Open\t2\n'})
    assert "--literal-quotes" in refusal(kiln, path)
    assert read(kiln, path, "--literal-quotes")[0] == ['"Go," she said', '"Open']


def test_several_text_fields_are_joined(kiln, tmp_path):
    path = write(tmp_path, {"a.jsonl": '{"title": "T", "body": "B"}\n{"body": "only"}\n'})
    fields = ["--text-field", "title", "--text-field", "body"]
    assert read(kiln, *fields, path) == (["T\n\nB", "only"], "")
    assert "--text-field bdoy: no record" in refusal(kiln, path, *fields, "--text-field", "bdoy")


@pytest.mark.parametrize(
    ("name", "content", "flag"),
    [
        ("unnamed", '{"body": "a"}\n', "--format jsonl"),
        ("lines.txt", '{"text": "a"}\n', "--format jsonl"),
        ("table.txt", "id,text\n1,a\n", "--format csv"),
        ("excel.txt", "question\tanswer\nQ\tA\n", "--format csv"),
    ],
)
def test_text_that_may_be_records_needs_a_format(kiln, tmp_path, name, content, flag):
    path = write(tmp_path, {name: content})
    assert flag in refusal(kiln, path)
    assert read(kiln, path, "--format", "text") == ([content], "")


BAD_RECORDS = {
    "a.jsonl": (b'{"text":"a"}\n{"text":oops}\n{"text":"\xff"}\n{"x":1}\n{"text":"b"}', "line 2"),
    "a.json": (b'[\n{"text":"a"},\n7,\n{"text":[]},\n{"text":},\n{"text":"b"}]', "row 2 (line 3)"),
    "a.csv": (b'id,text\n"\n",a\n2,x,y\n3,caf\xe9\n4,"x"y\n5,b\n', "row 3 (line 4)"),
}


@pytest.mark.parametrize("name", BAD_RECORDS)
def test_a_bad_record_is_named_or_counted_and_skipped(kiln, tmp_path, name):
    content, place = BAD_RECORDS[name]
    path = write(tmp_path, {name: content})
    assert f"{name}, {place}: " in refusal(kiln, path)
    texts, notices = read(kiln, path, "--skip-bad-records")
    assert texts == ["a", "b"]
    assert place in notices
    assert "3 bad records" in notices


def saved_array():
    out = io.BytesIO()
    np.save(out, np.arange(10))
    return out.getvalue()


BAD_FILES = {
    "cut.json": ('[{"text": "a"}, {"text": "b"}', "cut short"),
    "chats.jsonl": ('[{"text": "a"}]\n[{"text": "b"}]\n', "line 2: expected nothing after"),
    "stray.json": ('[{"text": "a"b"},\n{"text": "c"}]', "row 1: a string does not end"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "row 2: a quotation mark is never closed"),
    "twice.csv": ("text,text\na,b\n", "more than one column"),
    "flipped.gz": (gzip.compress(b"hello", 0).replace(b"hello", b"jello"), "damaged gzip"),
    "cut.xz": (lzma.compress(LINES.encode())[:-9], "cannot unpack"),
    "two.zip": (zipped({"a.txt": "a", "b.txt": "b"}), "unpack it"),
    "book.xlsx": (zipped({"[Content_Types].xml": "<a/>"}), "save the sheet as CSV"),
    "ids.npy": (saved_array(), "--bin-dtype"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_even_if_bad_records_are_skipped(kiln, tmp_path, name):
    content, phrase = BAD_FILES[name]
    message = refusal(kiln, write(tmp_path, {name: content}), "--skip-bad-records")
    assert name in message.splitlines()[-1]
    assert phrase in message


def test_a_huge_config_is_refused_unread(kiln, tmp_path):
    with (tmp_path / "config.json").open("w") as file:
        file.truncate(3 << 30)
    assert "3.00 GiB" in kiln.run("generate", "--model", tmp_path, status=2).stderr


@pytest.mark.heavy
def test_a_huge_word_is_refused_unless_it_is_read_as_bytes(kiln, tmp_path):
    path = write(tmp_path, {"word.gz": gzip.compress(b"a" * (1 << 20)) * 40})
    flags = ["tokenize", path, "--tokenizer", "bytes", "--out", tmp_path / "out.bin"]
    assert "over 16 MiB" in kiln.run(*flags, "--special-tokens", status=2).stderr
    assert kiln.json(*flags)["tokens"] == (40 << 20) + 1


def write_table(path, data, **options):
    if path.suffix == ".parquet":
        pq.write_table(data, path, row_group_size=3, **options)
        return path
    new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
    with new(path, data.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(data, max_chunksize=3)
    return path


@needs_arrow
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
@pytest.mark.parametrize("kind", ["string", "large_string", "string_view", "binary", "dictionary"])
def test_tables_give_the_same_documents(kiln, tmp_path, name, kind):
    column = pa.array([*TEXTS, None])
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    nested = [[{"role": "user", "content": "x"}]] * len(column)
    data = pa.table({"turns": nested, "Text": column, "id": range(len(column))})
    texts, notices = read(kiln, write_table(tmp_path / name, data, compression="zstd"))
    assert texts == TEXTS
    assert "row 8: its text is null" in notices


@needs_arrow
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_lists_and_structs_reach_the_records_whole(kiln, tmp_path, name):
    chat = [{"n": [1, -2], "ok": True, "role": "user"}, {"ok": False, "role": "ü"}]
    path = write_table(tmp_path / name, pa.table({"id": [1, 2], "chat": [None, chat]}))
    message = refusal(kiln, path, "--text-field", "chat")
    assert f"{name}, row 2: expected a string" in message
    assert json.dumps(chat, separators=(",", ":"), ensure_ascii=False) in message


@needs_arrow
def test_bad_tables_are_named(kiln, tmp_path):
    path = write_table(tmp_path / "a.parquet", pa.table({"body": [b"a", b"\xff", b"b\0"]}))
    assert 'has the columns "body"' in refusal(kiln, path)
    assert 'row 2: its "body" is not UTF-8' in refusal(kiln, path, "--text-field", "body")
    assert read(kiln, path, "--text-field", "body", "--skip-bad-records")[0] == ["a", "b\0"]
    with path.open() as pipe:
        assert "from a pipe" in refusal(kiln, "-", stdin=pipe)
    for name in ("b.parquet", "b.arrow", "b.feather"):
        whole = write_table(tmp_path / name, pa.table({"text": TEXTS})).read_bytes()
        assert f"cannot read {tmp_path / name}" in refusal(
            kiln, write(tmp_path, {name: whole[:-20]})
        )
    # It claims a header of 2 GB. Where the tests run under ASan, allocating that would crash.
    claim = write(tmp_path, {"c.arrow": b"\xff" * 7 + b"\x7f" + bytes(8)})
    limited = kiln.env | {"ASAN_OPTIONS": "max_allocation_size_mb=256"}
    assert (
        "cannot read"
        in kiln.run(
            "tokenize",
            claim,
            "--tokenizer",
            "bytes",
            "--out",
            tmp_path / "c.bin",
            env=limited,
            status=2,
        ).stderr
    )


@needs_arrow
def test_a_data_sets_folder_gives_only_its_records(kiln, tmp_path):
    write(tmp_path, {"README.md": "# Card", "dataset_info.json": "{}", "state.json": "{}"})
    write_table(tmp_path / "data-00000-of-00001.arrow", pa.table({"text": TEXTS}))
    assert read(kiln, tmp_path)[0] == TEXTS


def test_without_the_arrow_module_a_table_gets_a_message(kiln, tmp_path):
    for file in [BUILD / "kiln", *BUILD.glob("libkiln.so.?")]:
        shutil.copy(file, tmp_path)
    path = write_table(tmp_path / "a.parquet", pa.table({"text": TEXTS}))
    assert "without Apache Arrow" in refusal(kiln, path, program=tmp_path / "kiln")
