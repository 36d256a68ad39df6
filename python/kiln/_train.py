"""`kiln.train`."""

import dataclasses
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kiln._command import run_command
from kiln._data import Data, PathLike, as_paths
from kiln._flags import Flags, flags_of
from kiln._interrupt import cancellable, deferring_interrupts
from kiln._loader import load
from kiln._rewards import Reward, Scorer, split_rewards

OnStep = Callable[[dict[str, float]], object]


@dataclasses.dataclass(frozen=True)
class Run:
    """What a run has left. `model` and `best_model` are folders that `Model` and `train` open."""

    model: str
    steps: int
    loss: float | None = None
    val_loss: float | None = None
    best_model: str | None = None
    stopped: bool = False  # `on_step` ended it early, and it can be resumed.
    sample: str = dataclasses.field(default="", repr=False)
    plan: dict[str, Any] | None = dataclasses.field(default=None, repr=False)  # Of a dry run.


def train(
    *,
    model: PathLike | None = None,
    data: Data | None = None,
    val: Data | float | None = None,
    reward: Reward | Sequence[Reward] | None = None,
    on_step: OnStep | None = None,
    **settings: object,
) -> Run:
    """Trains as `kiln train` does, whose --help-all lists the settings.

    `data` and `val` are paths, records, or a table with Arrow's stream interface. A reward is a
    value of --reward, a function with TRL's signature, or a pair of a function and its weight.
    `on_step` gets each step's metrics, and ends the run if it returns False. Ctrl-C, and an
    exception in one of those functions, save a checkpoint before they are raised.
    """
    load()
    from kiln import _native

    specs, scorers = split_rewards(reward)
    known = [*_native.TRAIN_FLAGS, "--config"]
    flags = flags_of({"model": model, "reward": specs, **settings}, known, _native.TRAIN_TOGGLES)
    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        sources = {"data": data, "val": val}
        flags |= flags_of({key: as_paths(own, Path(scratch, key)) for key, own in sources.items()})
        for flag, usual in [("--gpus", ["1"]), ("--dry-run", ["false"])]:
            if flags.get(flag) == usual:
                del flags[flag]
        if "--gpus" not in flags and "--dry-run" not in flags:
            return train_here(flags, scorers, on_step)
        if scorers or (on_step and "--dry-run" not in flags):
            raise ValueError(
                "with gpus or dry_run, kiln runs in processes of its own, which cannot call"
                " Python functions; metrics.jsonl has each step, and a reward can be a command:"
            )
        result = run_command("train", flags)
    if "--dry-run" in flags:
        return Run(result["model"], result["steps"], plan=result)
    names = ["model", "steps", "loss", "val_loss", "best_model", "sample"]
    return Run(**{name: result[name] for name in names})


def train_here(flags: Flags, scorers: dict[str, Scorer], on_step: OnStep | None) -> Run:
    from kiln import _native

    with cancellable():
        trainer = _native.Trainer(flags, scorers)
    with deferring_interrupts() as interrupt:

        def goes_on(metrics: dict[str, float]) -> bool:
            metrics["step"] = int(metrics["step"])
            wish = on_step(metrics) if on_step else None
            # NumPy's False is not Python's, and a count of 0 is no wish to stop.
            return not interrupt.has_come and str(wish) != "False"

        done = trainer.train(goes_on)
        if done.stopped:
            advice = f"train again with out={str(Path(done.model).parent)!r} and resume=True"
            print(f"kiln: saved after step {done.steps}. To go on, {advice}", file=sys.stderr)
    return Run(
        done.model, done.steps, done.loss, done.val_loss, done.best_model, done.stopped, done.sample
    )
