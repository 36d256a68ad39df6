"""What kiln does on a machine whose card it cannot use. A fake driver shows the card."""

import re
import shutil
import subprocess

import pytest
from conftest import BUILD

TINY = "layers=1,heads=1,channels=8,context=8,vocab=257"
GENERATE = ["generate", "--model", TINY, "--max-tokens", 1]


@pytest.fixture(scope="module")
def cuda_major(kiln):
    """That of the build, or None if it has no CUDA."""
    found = re.search(r"CUDA (\d+)\.\d+\S* for sm_", kiln.run("--version").stdout)
    return found and int(found[1])


def with_card(kiln, capability=90, cuda=13, folder=BUILD):
    libraries = f"{BUILD}/tests/fake_driver:{folder}"
    fake = {"FAKE_CAPABILITY": str(capability), "FAKE_CUDA": f"{cuda}000"}
    return kiln.env | fake | {"LD_LIBRARY_PATH": libraries, "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def without_modules(tmp_path):
    """A folder with the library alone, as a build for the CPU leaves it."""
    shutil.copy(BUILD / "libkiln.so.0", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "command", [GENERATE, ["train", "--model", TINY, "--data", __file__, "--tokenizer", "bytes"]]
)
def test_a_build_for_the_cpu_refuses_to_leave_a_card_idle(kiln, without_modules, command, tmp_path):
    env = with_card(kiln, folder=without_modules)
    command = command + (["--steps", 1, "--out", tmp_path / "run"] if "train" in command else [])
    message = kiln.run(*command, env=env, status=2).stderr
    for phrase in ("built without CUDA", "pip install '.[cuda]'", "--device cpu"):
        assert phrase in message
    assert not (tmp_path / "run").exists()
    kiln.run(*command, "--device", "cpu", env=env)


def test_a_card_that_is_hidden_or_too_old_leaves_the_cpu(kiln, without_modules):
    env = with_card(kiln, folder=without_modules)
    for hidden in ("", "-1"):
        kiln.run(*GENERATE, env=env | {"CUDA_VISIBLE_DEVICES": hidden})
    turing = with_card(kiln, capability=75)
    kiln.run(*GENERATE, env=turing)
    message = kiln.run(*GENERATE, "--device", "cuda", env=turing, status=2).stderr
    assert "Fake card has compute capability 7.5, and kiln needs 8.0" in message


def test_an_old_driver_and_missing_libraries_get_their_cures(kiln, cuda_major, without_modules):
    if not cuda_major:
        pytest.skip("this build has no CUDA")
    message = kiln.run(*GENERATE, env=with_card(kiln, cuda=cuda_major - 1), status=2).stderr
    assert f"the driver runs CUDA {cuda_major - 1}; update the driver, or build kiln" in message

    shutil.copy(BUILD / "libkiln_cuda.so", without_modules)
    (without_modules / f"libcublasLt.so.{cuda_major}").write_text("")
    message = kiln.run(*GENERATE, env=with_card(kiln, folder=without_modules), status=2).stderr
    for phrase in ("libcublasLt", "pip install 'nvidia-cublas", "--device cpu"):
        assert phrase in message


def test_the_program_starts_without_nvidias_libraries():
    libraries = subprocess.run(["ldd", BUILD / "kiln"], capture_output=True, text=True, check=True)
    assert "libkiln.so" in libraries.stdout
    assert not re.search(r"libcu(da|blas|dnn)|libnv|libnccl|libkiln_", libraries.stdout)
