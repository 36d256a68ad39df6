"""What a prompt becomes, and how its answer is drawn and written, where the user does not say."""

import json
import math
import os
import resource
import shutil

import pytest
from chats import chat
from files import write_json_lines
from served import CHAT, PLAIN, serving

# Each part of the prompt shows in its number of tokens, which are bytes.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is false %}(quick){% endif %}{{ mood }}{% endif %}"
)
CONTEXT = 200
SAMPLING = {"temperature": 0.1, "top_k": 9, "top_p": 0.8, "min_p": 0.6, "repetition_penalty": 1.3}


def as_flags(values):
    return [word for name in values for word in ("--" + name.replace("_", "-"), values[name])]


@pytest.fixture(scope="module")
def plain_model(kiln, tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults") / "model"
    shape = f"arch=llama,layers=1,heads=2,channels=32,context={CONTEXT},tied=false"
    kiln.run("convert", "--model", shape, "--tokenizer", "bytes", "--to", "hf", "--out", folder)
    (folder / "checksums.txt").unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def model_with(plain_model, tmp_path):
    def copy(**config):
        shutil.copytree(plain_model, tmp_path / "model", dirs_exist_ok=True)
        (tmp_path / "model" / "generation_config.json").write_text(json.dumps(config))
        return tmp_path / "model"

    return copy


@pytest.fixture
def tokens(kiln):
    def generate(model, *flags):
        common = ["--prompt", "abc", "--max-tokens", 24, "--no-stop", "--device", "cpu"]
        return kiln.json("generate", "--model", model, *common, *flags)["tokens"]

    return generate


@pytest.fixture
def answers(kiln, plain_model, tmp_path):
    def generate(records, *flags, **options):
        file = write_json_lines(tmp_path / "prompts.jsonl", records)
        flags = ["--model", plain_model, "--prompts", file, "--device", "cpu", *flags]
        return kiln.run("generate", *flags, **options)

    return generate


@pytest.mark.parametrize("name", SAMPLING)
def test_a_value_in_generation_config_is_its_flags_default(plain_model, model_with, tokens, name):
    value = {
        name: 0.9 if name == "min_p" else 100 if name == "repetition_penalty" else SAMPLING[name]
    }
    model = model_with(**value)
    assert tokens(model) == tokens(plain_model, *as_flags(value)) != tokens(plain_model)
    neutral = {name: {"temperature": 0.8, "top_k": 0, "min_p": 0}.get(name, 1)}
    assert tokens(model, *as_flags(neutral)) == tokens(plain_model)


def test_do_sample_means_what_it_does_in_transformers(plain_model, model_with, tokens):
    assert tokens(model_with(do_sample=True)) == tokens(plain_model, "--temperature", 1)
    greedy = model_with(do_sample=False, temperature=0.7)
    assert tokens(greedy) == tokens(plain_model, "--temperature", 0)
    assert tokens(greedy, "--top-k", 5) == tokens(plain_model, "--top-k", 5, "--temperature", 0.7)


@pytest.mark.parametrize("config", [{"num_beams": 4}, {"top_p": "most"}])
def test_a_file_that_kiln_cannot_follow_is_refused(kiln, plain_model, model_with, tokens, config):
    model = model_with(**config, top_k=1)
    message = kiln.run("generate", "--model", model, status=2).stderr
    assert [*config][0] in message
    assert "--ignore-generation-config" in message
    assert tokens(model, "--ignore-generation-config") == tokens(plain_model)


def test_the_server_the_chat_and_a_file_of_prompts_follow_the_model(kiln, model_with, tmp_path):
    model = model_with(**SAMPLING)
    ignoring = ["--ignore-generation-config"]
    file = write_json_lines(tmp_path / "prompts.jsonl", [{"prompt": "abc"}])
    for command in (["generate", "--prompts", file], ["chat"]):
        texts = []
        for more in ([], [*ignoring, *as_flags(SAMPLING)], ignoring):
            with file.open() as turns:
                flags = ["--model", model, "--max-tokens", 24, "--device", "cpu", *more]
                texts.append(kiln.run(*command, *flags, stdin=turns).stdout)
        assert texts[0] == texts[1] != texts[2]
    asked = {"prompt": "abc", "seed": 1}
    with serving(kiln, model) as own, serving(kiln, model, *ignoring) as bare:
        found, wanted, other = (
            server.ask(PLAIN, asked | more)[1]["choices"]
            for server, more in ((own, {}), (bare, SAMPLING), (bare, {}))
        )
    assert found == wanted != other


@pytest.mark.parametrize("lora", [[], ["--lora", 2]])
def test_a_run_samples_as_the_model_that_it_came_from(kiln, model_with, tokens, tmp_path, lora):
    data = write_json_lines(tmp_path / "chats.jsonl", [chat("a", "b"), chat("c", "d")])
    flags = ["--data", data, "--steps", 1, "--sample-tokens", 0, "--device", "cpu", *lora]
    run = kiln.json("train", "--model", model_with(top_k=1), *flags, "--out", tmp_path / "run")
    greedy = tokens(run["model"], "--temperature", 0)
    assert tokens(run["model"]) == greedy != tokens(run["model"], "--top-k", 0)
    assert tokens(run["model"], "--tokenizer", "bytes") == greedy
    if lora:  # As PEFT saves an adapter: with a tokenizer, and no generation_config.json.
        ignore = shutil.ignore_patterns("generation_config.json", "checksums.txt")
        assert tokens(shutil.copytree(run["model"], tmp_path / "peft", ignore=ignore)) == greedy


def test_a_chats_answer_runs_on_and_a_text_says_why_it_ends(kiln, plain_model, answers):
    room = CONTEXT + 1 - len("user:a.assistant:")
    flags = ["generate", "--model", plain_model, "--prompt", "a", "--no-stop", "--device", "cpu"]
    answer = kiln.json(*flags, "--chat")
    assert (len(answer["tokens"]), answer["finish_reason"]) == (room, "length")
    assert "the context is full" in kiln.run(*flags, "--chat").stderr
    assert "--max-tokens" in kiln.run(*flags).stderr
    lines = answers([chat("a"), {"prompt": "a"}], "--no-stop").stdout.splitlines()
    assert [len(json.loads(line)["tokens"]) for line in lines] == [room, 128]


def test_a_prompt_that_is_too_long_is_refused(kiln, plain_model, tmp_path):
    flags = ["--model", plain_model, "--max-tokens", 1, "--device", "cpu"]
    for more in ([], ["--chat"], ["--no-cache"], ["--stop", "x"]):
        done = kiln.run("generate", *flags, "--prompt", "a" * (CONTEXT + 1), *more, status=2)
        assert (done.stdout, f"the context holds {CONTEXT}" in done.stderr) == ("", True)
    (tmp_path / "turns").write_text(f"{'a' * 100}\n" * 2)
    for more, status in (([], 2), (["--slide"], 0)):
        with (tmp_path / "turns").open() as turns:
            assert "--slide" in kiln.run("chat", *flags, *more, stdin=turns, status=status).stderr


def test_a_plain_prompt_spells_special_tokens_and_a_message_does_not(kiln, plain_model):
    flags = ["generate", "--model", plain_model, "--max-tokens", 2, "--logprobs", 0]
    text = "a<|endoftext|>"

    def scores(*more):
        return kiln.json(*flags, "--device", "cpu", *more)["logprobs"]

    assert scores("--prompt", text) == scores("--prompt-ids", 97, 256)
    assert scores("--prompt", text, "--no-special-tokens") == scores("--prompt-ids", *text.encode())
    for more, count in (([], 2), (["--no-special-tokens"], len(text))):
        with serving(kiln, plain_model, *more) as server:
            assert server.prompt_tokens(PLAIN, {"prompt": text}) == count
            assert server.prompt_tokens(CHAT, chat(text)) == len(f"user:{text}.assistant:")


def test_the_server_gives_a_template_its_variables(kiln, plain_model):
    with serving(kiln, plain_model, "--chat-template-kwargs", '{"mood": "calm"}') as server:
        for fields, prompt in [
            ({}, "user:a.assistant:calm"),
            ({"chat_template_kwargs": {"mood": "!"}}, "user:a.assistant:!"),
            ({"chat_template_kwargs": {"enable_thinking": False}}, "user:a.assistant:(quick)calm"),
            ({"enable_thinking": False}, "user:a.assistant:(quick)calm"),
            ({"system": "Hi"}, "system:Hi.user:a.assistant:calm"),
        ]:
            assert server.prompt_tokens(CHAT, chat("a") | fields) == len(prompt)
        assert server.ask(CHAT, chat("a") | {"chat_template_kwargs": [1]})[0] == 400
        assert server.ask(PLAIN, {"prompt": "a", "enable_thinking": False})[0] == 400


def test_a_records_fields_reach_the_prompt(kiln, plain_model, answers):
    tools = [{"name": "z", "description": "a"}]
    end = "<|endoftext|>"
    cases = [
        ({"prompt": "a", "system": "S"}, f"system:S{end}user:a{end}assistant:calm"),
        ({"Prompt": "a", "System_Prompt": "S"}, f"system:S{end}user:a{end}assistant:calm"),
        ({"prompt": chat("a")["messages"]}, f"system:flag{end}user:a{end}assistant:calm"),
        (
            chat("a", system="S") | {"tools": tools, "input": math.nan, "enable_thinking": False},
            f"{json.dumps(tools)}system:S{end}user:a{end}assistant:(quick)calm",
        ),
        (
            {"prompt": "a", "chat_template_kwargs": {"mood": "!"}, "question": "a", "label": 1},
            f"system:flag{end}user:a{end}assistant:!",
        ),
    ]
    flags = ["--max-tokens", 2, "--temperature", 0]
    chat_flags = ["--chat", "--system", "flag", "--chat-template-kwargs", '{"mood": "calm"}']
    done = answers([record | {"logprobs": 1} for record, _ in cases], *flags, *chat_flags)
    spelled = answers([{"prompt": text} for _, text in cases], *flags, "--logprobs", 1)
    for ours, theirs in zip(done.stdout.splitlines(), spelled.stdout.splitlines(), strict=True):
        for key in ("text", "tokens", "finish_reason", "logprobs", "top_logprobs"):
            assert json.loads(ours)[key] == json.loads(theirs)[key]
    assert 'the fields "label"' in done.stderr


@pytest.mark.parametrize(
    ("record", "phrase"),
    [
        ({"prompt": "a", "system": "S"}, "needs --chat"),
        ({"prompt": "a", "input": "b"}, '"input"'),
        (chat("a") | {"history": [["b", "c"]]}, '"history"'),
        (chat("a", system="S") | {"system": "T"}, "system differs"),
    ],
)
def test_a_field_that_the_prompt_would_lose_is_refused(answers, record, phrase):
    assert phrase in answers([record], status=2).stderr
    (first, value), (last, _) = record.items()
    flags = ["--max-tokens", 2]
    ignoring = answers([record], *flags, "--ignore-field", last)
    assert (ignoring.stdout, ignoring.stderr) == (answers([{first: value}], *flags).stdout, "")


def test_answers_that_cannot_be_written_fail_the_command(kiln, plain_model, answers, tmp_path):
    records = [{"prompt": "a", "max_tokens": 2}] * 3
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert "cannot write" in answers(records, stdout=full, status=1).stderr
        for command in (["generate"], ["generate", "--json"], ["chat"]):
            with (tmp_path / "prompts.jsonl").open() as turns:
                flags = ["--model", plain_model, "--max-tokens", 2, "--device", "cpu"]
                kiln.run(*command, *flags, stdin=turns, stdout=full, status=1)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (80, 80))

    out = tmp_path / "answers.jsonl"
    answers(records, "--out", out, preexec_fn=limit_files, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["prompts.jsonl"]
    assert answers(records, "--out", out).stdout == ""
    answers(records[:1], "--out", out, status=2)
    assert out.read_text() == answers(records).stdout


def test_generated_control_codes_do_not_reach_a_terminal(kiln, plain_model):
    flags = ["generate", "--model", plain_model, "--prompt", "\x1b]0;T\x07", "--device", "cpu"]
    flags += ["--no-stop", "--max-tokens", 150, "--temperature", 100]
    controls = {*range(32), 127} - {*b"\t\n\r"}
    assert controls & {*kiln.json(*flags)["tokens"]}
    keyboard, screen = os.openpty()
    kiln.run(*flags, stdout=screen)
    shown = os.read(keyboard, 9999)
    os.close(keyboard)
    os.close(screen)
    assert b"]0;T" in shown
    assert not controls & {*shown}
