"""The report's page, as a parser of HTML sees it."""

import json
import math
from html.parser import HTMLParser

import pytest
from files import write_json_lines

HOSTILE = '\n</pre><script>alert("x")</script><img src=x onerror=y> &amp; é'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def curves(self):
        lines = [attrs["points"].split() for tag, attrs in self.tags if tag == "polyline"]
        return [[tuple(map(float, point.split(","))) for point in line] for line in lines]


def test_runs_are_charted_and_users_text_stays_text(kiln, tmp_path):
    data = tmp_path / '<b>"data".txt'
    data.write_text("abc " * 100)
    runs = [tmp_path / "one", tmp_path / "<i>two"]
    for run, rate in zip(runs, (0.01, 0.001), strict=True):
        flags = ["--data", data, "--out", run, "--steps", 20, "--lr", rate, "--device", "cpu"]
        kiln.run("train", "--model", "layers=1,heads=1,channels=16,context=8", *flags)
    write_json_lines(runs[0] / "samples.jsonl", [{"step": 20, "text": HOSTILE}])
    sample = {"step": 20, "text": "<b>asked</b> and answered", "prompt": "<b>asked</b>"}
    write_json_lines(runs[1] / "samples.jsonl", [sample])
    kiln.run("report", *runs, "--out", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not {"script", "img", "link", "b", "i"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & attrs.keys() for _, attrs in page.tags)
    titles = [
        "Loss",
        "Validation loss",
        "Learning rate",
        "Gradient norm",
        "Throughput, in tokens/s",
    ]
    assert {*titles, "\n" + HOSTILE, str(data), "0.01", "0.001\n"} <= set(page.texts)
    assert page.texts[page.texts.index("<b>asked</b>") + 1] == " and answered"
    assert [tag for tag, _ in page.tags].count("mark") == 1
    differing = page.texts[page.texts.index("Settings that differ") : page.texts.index("Loss")]
    assert [text for text in differing if text.startswith("--")] == ["--lr"]
    fast, slow, *_ = page.curves()
    assert [len(curve) for curve in page.curves()] == [20, 20, 1, 1] + [20] * 6
    assert fast[-1][1] > slow[-1][1] > slow[0][1]  # In SVG, a lower loss has a larger y.


def test_a_long_unfinished_run_makes_a_small_page(kiln, tmp_path):
    lines = [{"step": s, "loss": None if s == 5 else 9 / s**0.1} for s in range(1, 50001)]
    text = "".join(json.dumps(line) + "\n" for line in lines) + '{"step": 500'
    (tmp_path / "metrics.jsonl").write_text(text)
    for _ in range(2):
        kiln.run("report", tmp_path, "--out", tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 30000
    assert "50000" in Page(tmp_path / "page.html").texts
    done = kiln.run("report", tmp_path, "--out", tmp_path / "metrics.jsonl", status=2)
    assert "exists already" in done.stderr
    assert "not a run directory" in kiln.run("report", tmp_path / "nowhere", status=2).stderr


def test_axes_and_smoothing(kiln, tmp_path):
    losses, times = [1000, 100, 10, 1], [1000, 1000, 1000, 5000]
    lines = [{"step": i + 1, "loss": losses[i], "ms": times[i]} for i in range(4)]
    write_json_lines(tmp_path / "metrics.jsonl", lines)

    def drawn(*flags):
        kiln.run("report", tmp_path, "--out", tmp_path / "page.html", *flags)
        page = Page(tmp_path / "page.html")
        return page, *zip(*page.curves()[0], strict=True)

    def assert_spaced_as(pixels, values):
        """Pixels have one decimal, and each curve spans over a hundred of them."""
        shares = [[(v - row[0]) / (row[-1] - row[0]) for v in row] for row in (pixels, values)]
        assert shares[0] == pytest.approx(shares[1], abs=0.2 / 100)

    _, across, up = drawn("--log-y", "--x", "time")
    assert_spaced_as(across, [1, 2, 3, 8])
    assert_spaced_as(up, [3, 2, 1, 0])
    _, across, up = drawn("--log-x", "--smoothing", 0.5)
    assert_spaced_as(across, [math.log(step) for step in (1, 2, 3, 4)])
    assert_spaced_as(up, [1000, 600 / 1.5, 310 / 1.75, 156 / 1.875])
    assert "step's tokens" in kiln.run("report", tmp_path, "--x", "tokens", status=2).stderr
    stored = {"version": 1, "flags": {"--tokens-per-step": ["500000"]}, "facts": {}}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert {"tokens", "2M"} <= set(drawn("--x", "tokens")[0].texts)
