"""Answers that follow a schema, from models that have never seen JSON."""

import datetime
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from chats import chat
from files import write_json_lines
from served import ANSWERS, CHAT, ENDLESS, PLAIN, serving, taught_model
from test_serve import client_of

# These let a model with fresh weights end its strings and lists soon.
CLOSING = {ord(mark): 4 for mark in '"]},'}
SHORT_TEXT = {"type": "string", "maxLength": 12}


def tagged_union(tags, required):
    kinds = {
        f"k{i}": {"type": "object", "properties": {"a/b": {"const": tag}}, "required": required}
        for i, tag in enumerate(tags)
    }
    choices = [{"$ref": f"#/$defs/{name}"} for name in kinds]
    return {"$defs": kinds, "oneOf": choices, "discriminator": {"propertyName": "a/b"}}


SCHEMAS = [
    {"type": "object"},
    {"type": "array", "minItems": 1},
    {"type": "object", "required": ["b", "a"]},
    {"type": "string", "minLength": 40, "maxLength": 40},
    {"type": "string", "pattern": "^[a-c]{3}-\\d+$"},
    {"type": ["integer", "null"], "minimum": -3, "maximum": 12},
    {"enum": ['a "b"', 1.5, None, {"c": []}]},
    {"type": "array", "prefixItems": [{"const": "é"}, {"type": "boolean"}], "minItems": 2},
    tagged_union("xy", ["a/b"]),
    {
        "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
        "properties": {
            "not": {"$ref": "#/$defs/tree"},
            "if": {"anyOf": [SHORT_TEXT, {"const": 1}]},
        },
        "required": ["not", "if"],
    },
]


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_each_answer_fits_its_schema_beside_others(kiln, device):
    def texts(schema):
        asked = {"prompt": "a", "max_tokens": 3000, "n": 6, "seed": 0, "logit_bias": CLOSING}
        status, answer = server.ask(PLAIN, asked | as_format(schema))
        assert status == 200, answer
        assert {choice["finish_reason"] for choice in answer["choices"]} == {"stop"}
        return [choice["text"] for choice in answer["choices"]]

    flags = ["--device", device, "--precision", "fp32", "--batch", 8]
    with serving(kiln, ENDLESS, *flags) as server, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(texts, SCHEMAS))
        assert texts(SCHEMAS[-1]) == together[-1]
    for schema, answers in zip(SCHEMAS, together, strict=True):
        for text in answers:
            jsonschema.validate(json.loads(text), schema)
    assert len({text for answers in together for text in answers}) > 3 * len(SCHEMAS)
    assert {tuple(json.loads(text))[:2] for text in together[2]} == {("b", "a")}


@pytest.fixture(scope="module")
def server(kiln):
    with serving(kiln, taught_model(kiln), "--device", "cpu") as running:
        yield running


def test_openais_client_parses_an_answer(server):
    class Cone(pydantic.BaseModel):
        kind: Literal["cone"]
        number: Annotated[int, pydantic.Field(ge=1, le=12)]

    class Probe(pydantic.BaseModel):
        kind: Literal["probe"]
        is_hot: bool

    class Firing(pydantic.BaseModel):
        glaze: Annotated[str, pydantic.Field(max_length=20)] | None
        start: datetime.date
        gauge: Cone | Probe
        spare: Annotated[Cone | Probe, pydantic.Field(discriminator="kind")]

    asked = {"model": "m", **chat("Glaze?"), "temperature": 0, "max_tokens": 600}
    chats = client_of(server).chat.completions
    assert isinstance(
        chats.parse(**asked, response_format=Firing).choices[0].message.parsed, Firing
    )
    asked |= {"response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 100}}
    assert json.loads(chats.create(**asked).choices[0].message.content) == {}
    plain = chats.create(**asked | {"response_format": {"type": "text"}, "logit_bias": {}})
    assert plain.choices[0].message.content == ANSWERS["Glaze?"]


@pytest.mark.parametrize(
    ("schema", "phrase"),
    [
        ([], "expected an object"),
        ({"type": "array", "items": {"not": {"const": 1}}}, "has not"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "enum": ["a", "bb"], "minLength": 2}, "enum beside minLength"),
        ({"minimum": 1}, "with no type"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"type": "string", "pattern": "a(?=b)"}, "cannot be held"),
        ({"type": "string", "pattern": "("}, "cannot be held"),
        ({"$ref": "#/$defs/missing"}, "cannot be held"),
        ({"$ref": "other.json"}, "cannot be held"),
        ({"allOf": [{"type": "integer"}, {"const": 1}]}, "allOf"),
        ({"oneOf": [{"type": "integer"}, {"const": 1}]}, "oneOf"),
        (tagged_union("xx", ["a/b"]), "oneOf"),
        (tagged_union("xy", []), "oneOf"),
        ({"type": "thing"}, "cannot be held"),
        ({"type": "object", "properties": 1, "required": ["a"]}, "the schema"),
        ({"description": "a" * 70000}, "the limit is 65536"),
    ],
    ids=range(17),
)
def test_a_schema_is_followed_or_refused(server, schema, phrase):
    for _ in range(2):
        status, answer = server.ask(CHAT, chat("Fire?") | as_format(schema) | {"max_tokens": 1})
        assert status == 400, answer
        assert phrase in answer["error"]["message"]


def test_a_schema_that_takes_for_ever_is_refused_and_holds_up_nobody(server):
    properties = {f"p{i}": True for i in range(4000)}
    endless = as_format({"properties": properties, "minProperties": 2000, "maxProperties": 3000})
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(server.ask, CHAT, chat("Fire?") | endless | {"max_tokens": 1})
        answered = 0
        while not refusal.done():
            answer = server.ask(CHAT, chat("Fire?") | {"temperature": 0})[1]
            assert answer["choices"][0]["message"]["content"] == ANSWERS["Fire?"]
            answered += 1
            time.sleep(0.05)
    assert "too complex" in refusal.result()[1]["error"]["message"]
    assert answered > 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_commands_take_a_file(kiln, tmp_path, encoding):
    schema = {"type": "object", "properties": {"färg": {"enum": ["blå"]}}, "required": ["färg"]}
    file = tmp_path / "schema.json"
    file.write_text(json.dumps(schema, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    flags = ["--model", taught_model(kiln), "--json-schema", file, "--device", "cpu"]
    prompts = write_json_lines(tmp_path / "prompts.jsonl", [chat("Fire?"), {"prompt": "a"}])
    lines = kiln.run("generate", *flags, "--prompts", prompts).stdout.splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    texts.append(kiln.run("generate", *flags, "--chat", "--prompt", "Clay?").stdout)
    (tmp_path / "turns").write_text("Glaze?\n")
    with (tmp_path / "turns").open() as turns:
        texts.append(kiln.run("chat", *flags, stdin=turns).stdout)
    assert [json.loads(text) for text in texts] == [{"färg": "blå"}] * 4
    assert "does not go with" in kiln.run("generate", *flags, "--no-stop", status=2).stderr
