"""kiln against Transformers' GPT-2: logits, losses, all gradients, and ten optimizer steps."""

import subprocess

import oracle
import pytest
import torch
from safetensors.torch import load_file, save_file

# layers, heads, channels, context, vocab; then B and T.
SHAPES = {
    "aligned": ((3, 3, 192, 256, 1000), 4, 256),
    "odd": ((2, 4, 60, 41, 331), 8, 37),
    "one_token": ((2, 2, 128, 8, 331), 256, 1),
}


class Problem:
    def __init__(self, shape, folder):
        sizes, batch, seq = shape
        self.folder = folder
        self.model = oracle.make_model(*sizes)
        self.model.save_pretrained(folder / "model")
        ids = torch.randint(self.model.config.vocab_size, (oracle.STEPS * batch, seq + 1))
        self.tokens, self.targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
        rows = {"tokens": self.tokens.int(), "targets": self.targets.int()}
        save_file(rows, folder / "rows.safetensors")
        self.exact = self.in_torch(torch.float64)

    def in_torch(self, dtype, device="cpu", muon=False):
        return oracle.run(self.model, self.tokens, self.targets, dtype, device, muon)

    def in_kiln(self, kiln, path, precision, optimizer="adamw"):
        out = self.folder / f"{path}-{precision}.safetensors"
        files = [self.folder / "model", self.folder / "rows.safetensors"]
        how = [path, precision, optimizer, str(oracle.EPSILON)]
        subprocess.run([kiln.probe, *files, *how, out], check=True, timeout=300)
        return load_file(out)

    def errors(self, results):
        assert results.keys() == self.exact.keys()
        return {name: (results[name].double() - e).norm().item() for name, e in self.exact.items()}

    def assert_within(self, factor, ours, theirs):
        """Each tensor's error against float64 is at most `factor` times PyTorch's."""
        ours, theirs = self.errors(ours), self.errors(theirs)
        ratios = {name: ours[name] / theirs[name] for name in ours}
        print("largest ratio:", max(ratios.items(), key=lambda item: item[1]))
        assert not {name: ratio for name, ratio in ratios.items() if not ratio <= factor}


@pytest.fixture(scope="module", params=SHAPES)
def problem(request, tmp_path_factory):
    return Problem(SHAPES[request.param], tmp_path_factory.mktemp(request.param))


def test_fp32(kiln, problem, device):
    # Both round to the same format, and differ in the order of their sums. Adding n terms in a
    # row errs by about √n roundoffs, and PyTorch's cascades by about √log n. With n up to 1024
    # that is a factor of 10. One TF32 matmul would show as a factor of thousands.
    ours = problem.in_kiln(kiln, "cpu" if device == "cpu" else "cudnn", "fp32")
    problem.assert_within(10, ours, problem.in_torch(torch.float32))


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("path", ["cudnn", "no-cudnn"])
def test_bf16_errs_at_most_twice_as_much_as_autocast(kiln, problem, path):
    ours = problem.in_kiln(kiln, path, "bf16")
    problem.assert_within(2, ours, problem.in_torch(torch.bfloat16, "cuda"))


def test_muon_moves_the_weights_as_pytorchs_does(kiln, device, tmp_path):
    problem = Problem(SHAPES["odd"], tmp_path)
    how = ("cpu", "fp32") if device == "cpu" else ("cudnn", "bf16")
    ours = problem.in_kiln(kiln, *how, "muon")
    theirs = problem.in_torch(torch.float32, muon=True)
    # PyTorch orthogonalises in bf16, with 17 roundings, and so does kiln on a GPU.
    tolerance = 17 * 2**-8 * (1 if device == "cpu" else 2)
    for name, start in oracle.parameters_of(problem.model).items():
        if start.dim() == 2 and name.startswith("h."):
            wanted = theirs[f"trained.{name}"]
            moved = (wanted - start).norm()
            assert (ours[f"trained.{name}"] - wanted).norm() < tolerance * moved, name
            assert (problem.exact[f"trained.{name}"] - wanted).norm() > tolerance * moved, name
