"""Sample chats, real templates, and small tokenizers that have their special tokens."""

import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

from tokenizer_families import family_json
from tokenizers import Tokenizer

SPECIAL = re.compile(r"<\|\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS)\]")
SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": "Its name"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "<b>Météo</b>", "parameters": SCHEMA},
    }
]


def chat(*turns: str, system: str | None = None) -> dict[str, Any]:
    """The user and the assistant take turns."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for i, turn in enumerate(turns):
        messages.append({"role": "assistant" if i % 2 else "user", "content": turn})
    return {"messages": messages}


def chat_with_tools() -> dict[str, Any]:
    function = {"name": "weather", "arguments": {"town": "Åre", "days": 2.0, "also": [None, True]}}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "Minus 3"},
        {"role": "assistant", "content": "It is."},
    ]
    return {"messages": messages, "tools": TOOLS}


def stock_template(name: str) -> Path:
    """A model's own template, from the copies that TRL ships."""
    file = f"trl/chat_templates/{name}.jinja"
    return Path(str(importlib.metadata.distribution("trl").locate_file(file)))


def write_tokenizer(folder: Path, family: str, template: str | None) -> Path:
    tokenizer = Tokenizer.from_str(family_json(family))
    tokenizer.add_special_tokens(sorted({"<s>", "</s>", *SPECIAL.findall(template or "")}))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    if template is not None:
        config["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def scored_texts(folder: Path, example: dict[str, list[int]]) -> list[str]:
    """The text of each run of scored tokens."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    runs = re.finditer("1+", "".join(map(str, example["scored"])))
    return [tokenizer.decode(example["ids"][slice(*run.span())], False) for run in runs]


def ask(kiln: Any, scratch: Path, requests: list[dict[str, Any]]) -> Any:
    """The answers of tests/chat_probe.cpp."""
    (scratch / "requests.json").write_text(json.dumps(requests, default=str))
    probe = kiln.probe.with_name("kiln_chat_probe")
    return json.loads(kiln.run(scratch / "requests.json", program=probe).stdout)


def turns_of(answer: dict[str, Any]) -> list[tuple[list[int], list[int]]]:
    """For each run of scored tokens in the examples: the ids before it, and its own."""
    return [
        (example["ids"][: run.start()], example["ids"][slice(*run.span())])
        for example in answer["examples"]
        for run in re.finditer("1+", "".join(map(str, example["scored"])))
    ]
