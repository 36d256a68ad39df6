"""The server's page, in Firefox."""

import os
from pathlib import Path

import pytest
from chats import chat
from conftest import skip_unless_required
from files import write_json_lines
from llama_cpp import CACHE
from served import ANSWERS, serving, taught_model

pytestmark = pytest.mark.heavy

MARKUP = "<img src=x onerror=alert(1)>&amp;"


@pytest.fixture
def browser(monkeypatch):
    folder = CACHE / "kiln" / "firefox"
    if not (folder / "bin" / "geckodriver").exists():
        skip_unless_required("KILN_REQUIRE_FIREFOX", f"{folder} has no geckodriver")
    from selenium import webdriver

    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(folder / "bin" / "FirefoxApp" / "firefox")
    options.add_argument("--headless")
    env = os.environ | {
        "LD_LIBRARY_PATH": str(folder / "lib"),
        "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1",
    }
    service = webdriver.FirefoxService(str(folder / "bin" / "geckodriver"), env=env)
    with webdriver.Firefox(options, service) as driver:
        yield driver


def test_the_base_and_an_adapter_answer_side_by_side_in_plain_text(kiln, browser, tmp_path):
    from selenium.webdriver import Keys
    from selenium.webdriver.support.wait import WebDriverWait

    data = write_json_lines(tmp_path / "chats.jsonl", [chat("Fire?", MARKUP)])
    flags = ["--data", data, "--lora", 16, "--steps", 120, "--lr", 0.01, "--sample-tokens", 0]
    base = taught_model(kiln)
    kiln.run("train", "--model", base, *flags, "--device", "cpu", "--out", tmp_path / "run")

    def texts(selector):
        found = browser.find_elements("css selector", selector)
        return [element.get_property("textContent") for element in found]

    def say(text, answers):
        browser.find_element("id", "message").send_keys(text, Keys.ENTER)
        wait.until(lambda _: len(texts(".assistant")) == answers and texts("#send") == ["Send"])

    wait = WebDriverWait(browser, 60, 0.05)
    flags = ["--adapter", f"<b>tuned={tmp_path / 'run'}", "--api-key", "glaze"]
    with serving(kiln, base, *flags, "--device", "cpu") as server:
        browser.get(server.url)
        wait.until(lambda _: "API key" in texts("#problem")[0])
        browser.find_element("id", "key").send_keys("glaze", Keys.ENTER)
        wait.until(lambda _: texts("option") == [str(base), "<b>tuned"] * 2)
        browser.find_element("id", "temperature").send_keys("0")
        say("Fire?", 2)
        assert texts(".assistant") == [ANSWERS["Fire?"], MARKUP]
        assert not texts("main img, main b, .error")
        browser.find_element("id", "compare").click()
        say("Fire?", 1)
        say("Clay?", 2)
        assert texts(".assistant") == ["At dawn.", "Hot."]  # The second depends on the first turn.
        browser.find_element("id", "temperature").clear()
        browser.find_element("id", "temperature").send_keys("-1")
        say("Fire?", 3)
        assert "temperature is -1" in texts(".error")[0]
        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        assert {Path(entry["name"]).name for entry in loaded} == {"models", "completions"}
        assert all(entry["name"].startswith(server.url) for entry in loaded)
