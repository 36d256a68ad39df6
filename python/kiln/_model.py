"""`kiln.Model`."""

import dataclasses
import json
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal

from kiln._data import PathLike
from kiln._flags import Flags, flags_of
from kiln._interrupt import cancellable
from kiln._loader import load

if TYPE_CHECKING:
    from kiln import _native

Chat = str | Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: Literal["stop", "length"]
    tokens: list[int] = dataclasses.field(repr=False)  # A stop token is among them.


def answer_of(native: "_native.Answer") -> Answer:
    return Answer(native.text, "length" if native.is_cut else "stop", native.tokens)


def sampling_flags(settings: Mapping[str, object]) -> Flags:
    from kiln import _native

    return flags_of(settings, _native.ANSWER_FLAGS)


def chat_requests(chats: Iterable[Chat], settings: dict[str, object]) -> tuple[list[str], Flags]:
    """Each chat as JSON with the settings that shape its prompt, and the other settings."""
    shared = {key: settings.pop(key, None) for key in ("system", "tools", "chat_template_kwargs")}
    turns = ([{"role": "user", "content": own}] if isinstance(own, str) else own for own in chats)
    return [json.dumps({"messages": own, **shared}) for own in turns], sampling_flags(settings)


class Model:
    """A model's weights on a device, until it is closed or dropped.

    It takes what --model does. Its settings are `device`, `precision`, `quantize`, `batch`,
    `cache_memory` and `ignore_generation_config`. Its methods take the sampling flags of
    `kiln generate`, such as `max_tokens` and `temperature`. A chat is a list of messages or the
    user's words, and may come with `system`, `tools` and `chat_template_kwargs`.
    """

    def __init__(
        self, model: PathLike, *, base: PathLike = "", tokenizer: PathLike = "", **settings: object
    ) -> None:
        load()
        from kiln import _native

        flags = flags_of(settings, _native.GENERATOR_FLAGS)
        names = [os.fspath(name) for name in (model, tokenizer, base)]
        self._lock = threading.Lock()
        self._generator: _native.Generator | None = None
        with cancellable():
            self._generator = _native.Generator(names[0], names[1], names[2], flags)

    def chat(self, messages: Chat, **settings: object) -> Answer:
        [request], flags = chat_requests([messages], settings)
        with cancellable() as interrupt:
            return self._answer(request, True, flags, lambda _: not interrupt.has_come)

    def stream(self, messages: Chat, **settings: object) -> Iterator[str]:
        """Yields a chat's answer as it is written. Leaving the loop ends the answer."""
        [request], flags = chat_requests([messages], settings)
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        is_left = threading.Event()

        def goes_on(text: str) -> bool:
            pieces.put(text)
            return not is_left.is_set()

        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(self._answer, request, True, flags, goes_on)
            answer.add_done_callback(lambda _: pieces.put(None))
            try:
                yield from filter(None, iter(pieces.get, None))
            finally:
                is_left.set()
            answer.result()

    def generate(self, prompt: str, **settings: object) -> Answer:
        """Continues a text, with no chat template."""
        flags = sampling_flags(settings)
        with cancellable() as interrupt:
            return self._answer(prompt, False, flags, lambda _: not interrupt.has_come)

    def chat_all(self, chats: Iterable[Chat], **settings: object) -> list[Answer]:
        """Answers the chats side by side, which is much faster than one at a time."""
        requests, flags = chat_requests(listed(chats), settings)
        return self._answer_all(requests, True, flags)

    def generate_all(self, prompts: Iterable[str], **settings: object) -> list[Answer]:
        return self._answer_all(listed(prompts), False, sampling_flags(settings))

    def close(self) -> None:
        """Frees the device's memory now, even if something still refers to the model."""
        with self._lock:
            self._generator = None

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> "_native.Generator":
        if self._generator is None:
            raise ValueError("this model is closed")
        return self._generator

    def _answer(
        self, prompt: str, is_chat: bool, flags: Flags, goes_on: Callable[[str], bool]
    ) -> Answer:
        with self._lock:
            return answer_of(self._open().answer(prompt, is_chat, flags, goes_on))

    def _answer_all(self, prompts: list[str], are_chats: bool, flags: Flags) -> list[Answer]:
        with self._lock, cancellable():
            return [*map(answer_of, self._open().answer_all(prompts, are_chats, flags))]


def listed(prompts: Iterable[Any]) -> list[Any]:
    if isinstance(prompts, str):
        raise TypeError("expected a list of prompts, and not one text")
    return list(prompts)
