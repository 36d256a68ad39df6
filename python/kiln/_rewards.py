"""Python functions as rewards, called as TRL calls them."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kiln._native import Attempt

RewardFunction = Callable[..., Iterable[float | None]]
Reward = str | RewardFunction | tuple[RewardFunction, float]
Scorer = Callable[[list["Attempt"]], list[float | None]]


def split_rewards(given: Reward | Sequence[Reward] | None) -> tuple[list[str], dict[str, Scorer]]:
    """Returns the values of --reward, and the functions that some of them name."""
    rewards: Any = [] if given is None else given
    is_weighted = (
        isinstance(rewards, tuple) and len(rewards) == 2 and isinstance(rewards[1], int | float)
    )
    specs: list[str] = []
    scorers: dict[str, Scorer] = {}
    for reward in rewards if isinstance(rewards, list | tuple) and not is_weighted else [rewards]:
        if isinstance(reward, str):
            specs.append(reward)
            continue
        function, weight = reward if isinstance(reward, tuple) else (reward, 1)
        if not callable(function):
            raise TypeError(f"a reward is text or a function, and not {type(function).__name__}")
        own = getattr(function, "__name__", type(function).__name__)
        name = re.sub(r"\W", "", own, flags=re.ASCII) or "function"
        name += f"_{len(specs) + 1}" if name in scorers else ""
        scorers[name] = scorer_for(function, name)
        specs.append(f"function:{name}" + ("" if weight == 1 else f"*{weight}"))
    return specs, scorers


def scorer_for(function: RewardFunction, name: str) -> Scorer:
    def score(attempts: list["Attempt"]) -> list[float | None]:
        scores = function(**arguments_for(attempts))
        if not isinstance(scores, Iterable) or isinstance(scores, str):
            raise TypeError(f"the reward {name} must return a list with a number for each answer")
        return [None if each is None else float(each) for each in scores]

    return score


def arguments_for(attempts: list["Attempt"]) -> dict[str, list[Any]]:
    """`prompts`, `completions` and `completion_ids`, and a list for each column of the data."""
    records = [json.loads(attempt.record) for attempt in attempts]
    columns = dict.fromkeys(name for record in records for name in record if name != "prompt")
    arguments = {name: [record.get(name) for record in records] for name in columns}
    arguments |= {"prompts": [], "completions": [], "completion_ids": []}
    for attempt, record in zip(attempts, records, strict=True):
        chat = chat_in(record)
        reply = [{"role": "assistant", "content": attempt.completion}]
        arguments["prompts"].append(chat or attempt.prompt)
        arguments["completions"].append(reply if chat else attempt.completion)
        arguments["completion_ids"].append(attempt.tokens)
    return arguments


def chat_in(record: dict[str, Any]) -> list[Any]:
    """The messages that the model has answered, or none if its prompt is plain text."""
    chat = record.get("prompt") or record.get("messages")
    if not isinstance(chat, list):
        return []
    is_answered = isinstance(chat[-1], dict) and chat[-1].get("role") == "assistant"
    return chat[:-1] if is_answered else chat
