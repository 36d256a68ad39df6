"""The types of src/python/module.cpp."""

from collections.abc import Callable, Mapping

_Flags = Mapping[str, list[str]]

CUDA_MAJOR: int
TRAIN_FLAGS: list[str]
TRAIN_TOGGLES: list[str]
ANSWER_FLAGS: list[str]
GENERATOR_FLAGS: list[str]

def set_log(listener: Callable[[str], None] | None, /) -> None: ...
def set_cancel_check(check: Callable[[], None] | None, /) -> None: ...
def save_arrow_stream(capsule: object, path: str, /) -> None: ...

class Attempt:
    prompt: str
    completion: str
    tokens: list[int]
    record: str

class TrainResult:
    model: str
    steps: int
    loss: float
    val_loss: float | None
    best_model: str | None
    stopped: bool
    sample: str

class Trainer:
    def __init__(
        self, flags: _Flags, rewards: Mapping[str, Callable[[list[Attempt]], list[float | None]]], /
    ) -> None: ...
    def train(self, on_step: Callable[[dict[str, float]], bool], /) -> TrainResult: ...

class Answer:
    text: str
    tokens: list[int]
    is_cut: bool

class Generator:
    def __init__(self, model: str, tokenizer: str, base: str, flags: _Flags, /) -> None: ...
    def answer(
        self, prompt: str, is_chat: bool, flags: _Flags, on_text: Callable[[str], bool], /
    ) -> Answer: ...
    def answer_all(self, prompts: list[str], are_chats: bool, flags: _Flags, /) -> list[Answer]: ...
