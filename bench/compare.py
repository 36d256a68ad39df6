"""Times kiln's training step beside PyTorch's, Transformers' or llm.c's, with the ratios."""

import argparse
import json
import re
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import existing_file, output_of, parser_with_kiln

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
    return [*shape, *lora, "--data", args.data, "--device", args.device]


def time_step(program: str, command: list[object], args: argparse.Namespace) -> Timing:
    counts = ["--warmup", args.warmup, "--steps", args.steps]
    result = json.loads(output_of(*command, *step_flags(args), *counts))
    return Timing(program, result["ms"], result["memory_bytes"])


def time_kiln(args: argparse.Namespace, folder: Path, precision: str) -> Timing:
    settings = ["--precision", precision, "--json"]
    if not args.train:
        return time_step("kiln bench step", [args.kiln, "bench", "step", *settings], args)
    run = folder / "run"
    flags = ["--steps", args.warmup + args.steps, "--out", run, *settings]
    result = json.loads(output_of(args.kiln, "train", *step_flags(args), *flags))
    lines = (run / "metrics.jsonl").read_text().splitlines()[args.warmup :]
    shutil.rmtree(run)
    median = statistics.median(json.loads(line)["ms"] for line in lines)
    return Timing("kiln train", median, result["memory_bytes"])


def time_torch(args: argparse.Namespace) -> list[Timing]:
    name = "Transformers" if args.model.endswith(".json") else "PyTorch"
    script = "transformers_step.py" if name == "Transformers" else "torch_step.py"
    command: list[object] = [sys.executable, HERE / script]
    if args.liger:
        name, command = "Liger", [*command, "--liger"]
    timings = [time_step(f"{name}, compiled", command, args)]
    if args.device == "cpu":  # There, compiling does not always help.
        timings.append(time_step(f"{name}, eager", [*command, "--eager"], args))
    return timings


def time_llmc(args: argparse.Namespace, folder: Path) -> list[Timing]:
    """From the same weights as kiln, recomputing nothing, with GELU fused and unfused."""
    model = folder / "model.bin"
    output_of(args.kiln, "convert", "--model", args.model, "--to", "llmc-bf16", "--out", model)
    steps = args.warmup + args.steps
    flags = ["-e", model, "-i", args.data, "-j", args.data, "-b", args.batch, "-t", args.seq]
    flags += ["-x", steps, "-v", steps, "-m", 1, "-s", 0, "-r", 0]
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
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    parser.add_argument("--train", action="store_true", help="time `kiln train` itself")
    parser.add_argument(
        "--fp8", action="store_true", help="time kiln in FP8 too; its peers stay in bf16"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--model", default="d12", help="a preset, or a config in bench/models")
    parser.add_argument("--lora", type=int, help="train adapters of this rank; the peer is PEFT")
    parser.add_argument("--liger", action="store_true", help="give Transformers Liger's kernels")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seq", type=int, default=1024)
    parser.add_argument("--warmup", type=int, default=5)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if (args.lora or args.liger) and not args.model.endswith(".json"):
        parser.error("--lora and --liger need a config as --model")
    if args.llmc and args.device == "cpu":
        parser.error("--llmc is llm.c's GPU program, so it needs --device cuda")

    print(f"{args.model}, {args.batch} × {args.seq}, {args.device}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        precisions = ["auto", "fp8"] if args.fp8 else ["auto"]
        ours = {precision: time_kiln(args, Path(name), precision) for precision in precisions}
        peers = time_llmc(args, Path(name)) if args.llmc else []
    peers += [] if args.no_torch else time_torch(args)
    for precision, kiln in ours.items():
        print(f"--precision {precision}")
        print_table(kiln, peers)


if __name__ == "__main__":
    main()
