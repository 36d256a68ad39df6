"""Times kiln's training step beside PyTorch's, Transformers', Unsloth's, llm.c's or its own."""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import existing_file, gpu_memory_bytes, output_of, parser_with_kiln

HERE = Path(__file__).resolve().parent
MIB = 1 << 20


@dataclass(frozen=True)
class Timing:
    program: str
    milliseconds: float
    memory_bytes: int


def step_flags(args: argparse.Namespace) -> list[object]:
    shape = ["--model", args.model, "--batch", args.batch, "--seq", args.seq]
    lora = ["--lora", args.lora] if args.lora else []
    recompute = ["--recompute", "block"] if args.recompute else []
    tokens = ["--tokens-per-step", args.tokens_per_step] if args.tokens_per_step else []
    return [*shape, *lora, *recompute, *tokens, "--data", args.data, "--device", args.device]


def time_step(
    program: str, command: list[object], args: argparse.Namespace, overrides: str = ""
) -> Timing:
    counts = ["--warmup", args.warmup, "--steps", args.steps]
    result = json.loads(output_of(*command, *step_flags(args), *counts, *shlex.split(overrides)))
    return Timing(program, result["ms"], result["memory_bytes"])


def time_training(name: str, command: list[object], args: argparse.Namespace) -> Timing:
    """Stops a long run after its first steps, since a large model's checkpoint takes minutes."""
    steps = args.warmup + args.steps
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        metrics = Path(folder, "run", "metrics.jsonl")
        flags = [*step_flags(args), "--steps", 1000 * steps, "--warmup", steps]
        flags += ["--val-every", 0, "--out", metrics.parent]
        with subprocess.Popen(list(map(str, command + flags)), stdout=log, stderr=log) as run:
            try:
                while not metrics.exists() or metrics.read_text().count("\n") < steps:
                    if run.poll() is not None:
                        log.seek(0)
                        sys.exit(f"{name} failed:\n{log.read()[-2000:]}")
                    time.sleep(0.1)
                memory = gpu_memory_bytes() if args.device == "cuda" else 0
            finally:
                run.kill()
        lines = metrics.read_text().splitlines()[args.warmup : steps]
    return Timing(name, statistics.median(json.loads(line)["ms"] for line in lines), memory)


def time_kiln(args: argparse.Namespace, precision: str) -> Timing:
    settings: list[object] = ["--precision", precision, *shlex.split(args.kiln_flags)]
    if args.train:
        return time_training("kiln train", [args.kiln, "train", *settings], args)
    return time_step("kiln bench step", [args.kiln, "bench", "step", "--json", *settings], args)


def time_torch(args: argparse.Namespace) -> list[Timing]:
    name = "Transformers" if Path(args.model).exists() else "PyTorch"
    script = "transformers_step.py" if name == "Transformers" else "torch_step.py"
    command: list[object] = [sys.executable, HERE / script]
    timings = []
    for part in args.liger or ["none"]:
        label, flags = (name, []) if part == "none" else (f"Liger ({part})", ["--liger", part])
        timings.append(time_step(f"{label}, compiled", [*command, *flags], args, args.torch_flags))
    if args.device == "cpu":  # There, compiling does not always help.
        timings.append(time_step(f"{name}, eager", [*command, "--eager"], args, args.torch_flags))
    return timings


def time_unsloth(args: argparse.Namespace, folder: Path) -> Timing:
    model = folder / "model"
    flags = ["--to", "hf", "--dtype", "bf16", "--tokenizer", "gpt2", "--out", model]
    output_of(args.kiln, "convert", "--model", args.model, *flags)
    command: list[object] = [sys.executable, HERE / "unsloth_step.py"]
    return time_step("Unsloth", command, args, shlex.join(["--model", str(model)]))


def time_llmc(args: argparse.Namespace, folder: Path) -> list[Timing]:
    """From the same weights as kiln, recomputing nothing, with GELU fused and unfused."""
    model = folder / "model.bin"
    output_of(args.kiln, "convert", "--model", args.model, "--to", "llmc-bf16", "--out", model)
    steps = args.warmup + args.steps
    flags = ["-e", model, "-i", args.data, "-j", args.data, "-b", args.batch, "-t", args.seq]
    flags += ["-x", steps, "-v", steps, "-m", 1, "-s", 0, "-r", 0]
    flags += ["-d", args.tokens_per_step] if args.tokens_per_step else []
    timings = []
    for fusion in (0, 2):
        text = output_of(args.llmc, *flags, "-ge", fusion, cwd=folder)
        times = [float(ms) for ms in re.findall(r"^step .*\| ([\d.]+) ms \|", text, re.MULTILINE)]
        memory = re.search(r"device memory usage: (\d+) MiB", text)
        if len(times) != steps or memory is None:
            sys.exit(f"expected {steps} step lines and a memory line from llm.c:\n{text[-2000:]}")
        median = statistics.median(times[args.warmup :])
        timings.append(Timing(f"llm.c -r 0 -ge {fusion}", median, int(memory[1]) * MIB))
    return timings


def print_table(kiln: Timing, peers: list[Timing]) -> None:
    print(f"{'':24}{'ms':>10}{'GiB':>8}{'kiln: speed':>13}{'memory':>8}")
    for timing in (kiln, *peers):
        line = f"{timing.program:24}{timing.milliseconds:10.2f}"
        line += f"{timing.memory_bytes / 1024 / MIB:8.2f}" if timing.memory_bytes else " " * 8
        if timing is not kiln:
            line += f"{timing.milliseconds / kiln.milliseconds:12.2f}×"
            if timing.memory_bytes:
                line += f"{kiln.memory_bytes / timing.memory_bytes:7.2f}×"
        print(line, flush=True)


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--data", type=existing_file, required=True, help="an llm.c token shard")
    parser.add_argument("--llmc", type=existing_file, help="train_gpt2cu, built with cuDNN")
    parser.add_argument("--release", type=existing_file, help="another kiln, at each precision")
    parser.add_argument("--kiln-flags", default="", help="more flags for kiln alone, in one string")
    parser.add_argument("--torch-flags", default="", help="the same for PyTorch's script")
    parser.add_argument("--recompute", action="store_true", help="each block, on both sides")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    parser.add_argument("--unsloth", action="store_true", help="time Unsloth too; it needs --lora")
    parser.add_argument("--train", action="store_true", help="time `kiln train` itself")
    parser.add_argument(
        "--fp8", action="store_true", help="time kiln in FP8 too; its peers stay in bf16"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--model", default="d12", help="a preset, a folder or bench/models/*.json")
    parser.add_argument("--lora", type=int, help="train adapters of this rank; the peer is PEFT")
    parser.add_argument(
        "--liger",
        nargs="+",
        choices=["none", "head", "all"],
        help="time the peer with each of these shares of Liger's kernels",
    )
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seq", type=int, default=1024)
    parser.add_argument("--tokens-per-step", type=int, help="of several batches, on both sides")
    parser.add_argument("--warmup", type=int, default=5)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if (args.lora or args.liger or args.recompute) and not Path(args.model).exists():
        parser.error("--lora, --liger and --recompute need a config or a folder as --model")
    if args.torch_flags and not args.tokens_per_step:
        parser.error("--torch-flags needs --tokens-per-step, so that both sides' steps stay alike")
    if args.llmc and args.device == "cpu":
        parser.error("--llmc is llm.c's GPU program, so it needs --device cuda")

    print(f"{args.model}, {args.batch} × {args.seq}, {args.device}", flush=True)
    precisions = ["auto", "fp8"] if args.fp8 else ["auto"]
    ours = {precision: time_kiln(args, precision) for precision in precisions}
    with tempfile.TemporaryDirectory() as name:
        peers = time_llmc(args, Path(name)) if args.llmc else []
        peers += [time_unsloth(args, Path(name))] if args.unsloth else []
    peers += [] if args.no_torch else time_torch(args)
    for precision, kiln in ours.items():
        print(f"--precision {precision}")
        other = [args.release, "train", "--precision", precision]
        release = [time_training("the other kiln", other, args)] if args.release else []
        print_table(kiln, peers + release)


if __name__ == "__main__":
    main()
