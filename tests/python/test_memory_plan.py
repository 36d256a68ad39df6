"""--dry-run --device cuda --memory plans for a card that is not at hand."""

from pathlib import Path

import pytest
from files import PAIRS, write_json_lines

MODELS = Path(__file__).parents[2] / "bench" / "models"
GIB = 2**30


@pytest.fixture
def plan(kiln, tmp_path):
    def run(model, memory, *flags, has_card=False, **options):
        data = write_json_lines(tmp_path / "data.jsonl", PAIRS * 200)
        command = [
            "train",
            "--model",
            MODELS / f"{model}.json",
            "--tokenizer",
            "bytes",
            "--dry-run",
        ]
        command += ["--data", data, "--seq", 2048, "--device", "cuda", "--memory", memory, *flags]
        env = kiln.env if has_card else kiln.env | {"CUDA_VISIBLE_DEVICES": ""}
        return (kiln.run if options else kiln.json)(*command, env=env, **options)

    return run


def test_a_machine_without_a_card_says_how_a_job_fits_one(plan):
    weights = 2 * 8.03e9  # Llama 8B in bf16.
    roomy = plan("llama-8b", 80, "--lora", 16, "--batch", 4)
    assert (roomy["batch"], roomy["recompute"], roomy["offload"]) == (4, "none", [])
    assert weights < roomy["memory_bytes"] < 79 * GIB

    small = plan("llama-8b", 12, "--lora", 16, "--batch", 4)
    assert "weights" in small["offload"]
    assert small["memory_bytes"] <= 11 * GIB
    assert small["host_bytes"] > 0.85 * weights

    # The state takes more than this machine has, and the other's host is not known.
    assert plan("qwen3-30b-a3b", 24, "--batch", 1)["host_bytes"] > 400e9
    refused = plan("llama-8b", 12, "--lora", 16, "--offload=false", status=2).stderr
    assert "beside 1 GiB for CUDA itself, and --memory allows 12" in refused


def test_a_quantised_model_looks_its_embedding_up_on_the_host(plan):
    flags = ["--lora", 16, "--quantize", "nf4", "--batch", 1]
    found = plan("llama-8b", 8, *flags)
    assert (found["offload"], found["host_bytes"]) == ([], 128256 * 4096 * 2)
    assert plan("llama-8b", 80, *flags, "--train-embeddings")["host_bytes"] == 0
    assert "8.03B parameters" in plan("llama-8b", 8, *flags, status=0).stdout


def test_ranks_are_planned_without_a_card_too(plan):
    flags = ["--gpus", 4, "--batch", 1, "--optimizer-state", "bf16"]
    assert [plan("llama-8b", memory, *flags)["shard"] for memory in (80, 30)] == [False, True]


def test_what_needs_the_card_itself_is_refused(plan):
    assert "no GPU" in plan("smollm2-135m", 24, "--minutes", 1, status=2).stderr


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama-8b", ["--lora", 16, "--quantize", "nf4", "--batch", 1]),
        ("llama-1b", ["--batch", 8]),
        ("qwen3.5-4b", ["--lora", 16, "--batch", 4]),
        ("gemma4-e4b", ["--lora", 16, "--batch", 2, "--recompute", "block"]),
        ("granite-1b-a400m", ["--batch", 8]),
    ],
)
def test_the_plan_is_near_that_of_a_real_card(plan, model, flags):
    real = plan(model, 200, *flags, has_card=True)["memory_bytes"]
    assert plan(model, 200, *flags)["memory_bytes"] == pytest.approx(real, rel=0.05)
