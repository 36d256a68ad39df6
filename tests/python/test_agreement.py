"""kiln against Transformers: logits, losses, all gradients, and ten optimizer steps."""

import copy
import math
import subprocess
from typing import NamedTuple

import oracle
import pytest
import torch
from families import CONFIGS, MIXTURES, without_kinks
from safetensors.torch import load, save_file
from transformers import PretrainedConfig


class Case(NamedTuple):
    config: PretrainedConfig  # Of any causal language model that both sides know.
    batch: int
    seq: int


def balanced(config):
    """With a balancing loss that is large enough to show, if the family has one."""
    config = copy.deepcopy(config)
    # Transformers 5.17 gives Granite's none, so test_experts.py checks that one.
    if hasattr(config, "output_router_logits") and config.model_type != "granitemoe":
        config.output_router_logits, config.router_aux_loss_coef = True, 0.5
    return config


CASES = {
    "gpt2-aligned": Case(oracle.gpt2_config(3, 3, 192, 256, 1000), batch=4, seq=256),
    "gpt2-odd": Case(oracle.gpt2_config(2, 4, 60, 41, 331), batch=8, seq=37),
    "gpt2-one_token": Case(oracle.gpt2_config(2, 2, 128, 8, 331), batch=256, seq=1),
    "llama": Case(CONFIGS["llama"], batch=4, seq=128),
    "llama-biases": Case(CONFIGS["llama-biases"], batch=8, seq=37),
    "mistral": Case(CONFIGS["mistral"], batch=4, seq=70),
    "qwen2": Case(CONFIGS["qwen2"], batch=4, seq=70),
    "qwen3": Case(CONFIGS["qwen3"], batch=4, seq=64),
    "smollm3": Case(CONFIGS["smollm3"], batch=4, seq=64),
    "granite": Case(CONFIGS["granite"], batch=4, seq=70),
    "phi3": Case(CONFIGS["phi3"], batch=4, seq=70),
    "olmo3": Case(CONFIGS["olmo3"], batch=4, seq=70),
    "qwen3_5": Case(CONFIGS["qwen3_5"], batch=2, seq=128),
    "gemma3": Case(CONFIGS["gemma3"], batch=4, seq=70),
    "gemma4": Case(CONFIGS["gemma4"], batch=4, seq=70),
    "gemma4_unified": Case(CONFIGS["gemma4_unified"], batch=4, seq=70),
} | {name: Case(balanced(config), batch=4, seq=70) for name, config in MIXTURES.items()}
MUON_CASES = ["gpt2-odd", "qwen3"]
# In bf16, a few elements make most of a short vector's error after ten steps, so one draw's ratio
# is mostly luck. Draws are pooled until the model's shortest vector has this many elements.
POOLED_ELEMENTS = 2048
MOST_DRAWS = 35  # DeltaNet has vectors with only one element for each head.


class Draw:
    """A random model and its batches, with the results in float64."""

    def __init__(self, case, folder, seed=0, device="cpu"):
        self.folder = folder / str(seed)
        self.model = oracle.random_model(case.config, seed)
        self.model.save_pretrained(self.folder / "model")
        ids = torch.randint(case.config.vocab_size, (oracle.STEPS * case.batch, case.seq + 1))
        self.tokens, self.targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
        rows = {"tokens": self.tokens.int(), "targets": self.targets.int()}
        save_file(rows, self.folder / "rows.safetensors")
        self.exact = self.in_torch(torch.float64, device)

    def in_torch(self, dtype, device="cpu", muon=None):
        return oracle.run(self.model, self.tokens, self.targets, dtype, device, muon)

    def errors(self, results):
        """Each tensor's distance from its value in float64."""
        assert results.keys() == self.exact.keys()
        return {name: (results[name].double() - e).norm().item() for name, e in self.exact.items()}


def in_kiln(kiln, draws, path, precision, optimizer="adamw", epsilon=oracle.EPSILON):
    """Each draw's results. One process takes them all, since starting CUDA is slow."""
    folders = [draw.folder for draw in draws]
    for folder in folders:
        (folder / "results.safetensors").unlink(missing_ok=True)
    how = [path, precision, optimizer, str(epsilon)]
    subprocess.run([kiln.probe, *how, *folders], check=True, timeout=300)
    return [load((folder / "results.safetensors").read_bytes()) for folder in folders]


def pooled_errors(draws, results):
    """Each tensor's error, as if its draws were joined into one long tensor."""
    errors = [draw.errors(of_draw) for draw, of_draw in zip(draws, results, strict=True)]
    return {name: math.hypot(*(of_draw[name] for of_draw in errors)) for name in errors[0]}


def beyond(factor, ours, theirs):
    """The tensors whose error is NaN, or more than `factor` times PyTorch's, with their ratios."""
    ratios = {name: ours[name] / theirs[name] for name in ours}
    print("largest ratio:", max(ratios.items(), key=lambda item: item[1]))
    return {name: ratio for name, ratio in ratios.items() if not ratio <= factor}


def fp32_errors_beyond(factor, kiln, case, device, folder):
    draw = Draw(case, folder, device=device)
    [ours] = in_kiln(kiln, [draw], "cpu" if device == "cpu" else "cudnn", "fp32")
    return beyond(factor, draw.errors(ours), draw.errors(draw.in_torch(torch.float32)))


@pytest.mark.parametrize("name", CASES)
def test_fp32(kiln, name, device, tmp_path):
    # Both round to the same format, and differ in the order of their sums. Adding n terms in a
    # row errs by about √n roundoffs, and PyTorch's cascades by about √log n. With n up to 1024
    # that is a factor of 10. One TF32 matmul would show as a factor of thousands.
    case = CASES[name]._replace(config=without_kinks(CASES[name].config))
    assert not fp32_errors_beyond(10, kiln, case, device, tmp_path)


def test_fp32_with_gpt_oss_clamping(kiln, device, tmp_path):
    """Only the first pass counts, for the reason that `without_kinks` gives."""
    found = fp32_errors_beyond(10, kiln, CASES["gpt_oss"], device, tmp_path)
    assert not [name for name in found if not name.startswith(("trained.", "step_losses"))]


@pytest.fixture(scope="module", params=CASES)
def draws_on_gpu(request, gpu, tmp_path_factory):
    """The draws of one case, and the pooled errors of PyTorch's bf16 autocast on them."""
    case, folder = CASES[request.param], tmp_path_factory.mktemp(request.param)
    shortest = min(p.numel() for p in oracle.random_model(case.config).parameters())
    seeds = range(min(math.ceil(POOLED_ELEMENTS / shortest), MOST_DRAWS))
    # Eager experts wait for the GPU at each one, which is slow while other tests share it.
    device = "cpu" if request.param in MIXTURES else "cuda"
    draws = [Draw(case, folder, seed, device) for seed in seeds]
    return draws, pooled_errors(draws, (draw.in_torch(torch.bfloat16, "cuda") for draw in draws))


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["cudnn", "no-cudnn"])
def test_bf16_errs_at_most_twice_as_much_as_autocast(kiln, draws_on_gpu, path):
    draws, theirs = draws_on_gpu
    assert not beyond(2, pooled_errors(draws, in_kiln(kiln, draws, path, "bf16")), theirs)


@pytest.mark.heavy
def test_the_bf16_limit_catches_a_fault_in_one_of_the_draws(kiln, tmp_path):
    """This checks the check where there is no GPU, with Adam's epsilon doubled as the fault."""
    draws = [Draw(CASES["gpt2-odd"], tmp_path, seed) for seed in range(3)]
    theirs = pooled_errors(draws, (draw.in_torch(torch.bfloat16) for draw in draws))
    ours = in_kiln(kiln, draws, "cpu", "fp32")
    assert not beyond(2, pooled_errors(draws, ours), theirs)
    [ours[1]] = in_kiln(kiln, [draws[1]], "cpu", "fp32", epsilon=2 * oracle.EPSILON)
    failures = beyond(2, pooled_errors(draws, ours), theirs)
    assert any(name.startswith("trained.") for name in failures)


@pytest.mark.parametrize("name", MUON_CASES)
def test_muon_moves_the_weights_as_pytorchs_does(kiln, name, device, tmp_path):
    """Against float64, with the limits that AdamW is held to. Each control must exceed them."""
    draw = Draw(CASES[name], tmp_path)
    on_cpu = device == "cpu"
    how = ("cpu", "fp32") if on_cpu else ("cudnn", "bf16")
    factor, dtype = (10, torch.float32) if on_cpu else (2, torch.bfloat16)
    matrices = [f"trained.{matrix}" for matrix in oracle.block_matrices_of(draw.model)]
    assert matrices
    draw.exact = draw.in_torch(torch.float64, device, muon={})

    def errors(results):
        of_all = draw.errors(results)
        return {matrix: of_all[matrix] for matrix in matrices}

    theirs = errors(draw.in_torch(dtype, device, muon={}))
    [ours] = in_kiln(kiln, [draw], *how, "muon")
    assert not beyond(factor, errors(ours), theirs)
    for fault in ({"nesterov": False}, {"ns_steps": 4}, {"momentum": 0.8}):
        faulty = draw.in_torch(torch.float64, device, muon=fault)
        assert beyond(factor, errors(faulty), theirs), fault
