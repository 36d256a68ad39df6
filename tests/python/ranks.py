"""A small job, and ways to start its ranks."""

import contextlib
import random
import shutil
import socket
import time

import pytest
from files import metrics_of
from safetensors.torch import load_file

MODEL = "layers=2,heads=1,channels=64,context=16"
STEPS = 8
# Ranks add the same gradients in another order. Each step's sums over 192 tokens then differ by
# √192 roundoffs of a loss near 5, and the steps' differences add up.
FP32_ROUNDING = STEPS * 192**0.5 * 5 * 2**-24
LOOPBACK = {"OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}
ONE_CARD = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


class Job:
    def __init__(self, kiln, folder):
        self.kiln, self.folder, self.data = kiln, folder, folder / "data.txt"
        words = random.Random(0).choices(["clay", "glaze", "fire", "kiln"], k=900)
        self.data.write_text(" ".join(words))
        self.env = kiln.env | LOOPBACK | {"OMP_NUM_THREADS": "1", "ASAN_OPTIONS": "detect_leaks=0"}

    def command(self, out, *more):
        flags = ["--model", MODEL, "--data", self.data, "--out", self.folder / out, "--keep", 0]
        flags += ["--steps", STEPS, "--batch", 1, "--tokens-per-step", 192, "--dropout", 0.1]
        return ["train", *flags, "--save-every", 4, "--sample-tokens", 2, "--device", "cpu", *more]

    def mpirun(self, ranks):
        if not shutil.which("mpirun"):
            pytest.skip("there is no mpirun")
        return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(ranks)]

    def under_mpirun(self, ranks, *args):
        return self.kiln.run(*args, before=self.mpirun(ranks), env=self.env)

    def await_checkpoint(self, out, process):
        while not any((self.folder / out).glob("step_????????")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)

    @contextlib.contextmanager
    def started(self, command, env, **options):
        with self.kiln.start(*command, env=env, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextlib.contextmanager
    def by_hand(self, *commands):
        env = self.env | ONE_CARD | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        env["WORLD_SIZE"] = str(len(commands))
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(
                    self.started(command, env | {"RANK": str(i), "NCCL_HOSTID": f"rank{i}"})
                )
                for i, command in enumerate(commands)
            ]

    def finish_by_hand(self, ranks, command):
        with self.by_hand(*[command] * ranks) as processes:
            for process in processes:
                errors = process.communicate(timeout=200)[1]
                assert process.returncode == 0, errors

    def assert_same_losses(self, out, other, tolerance=FP32_ROUNDING):
        found, wanted = (metrics_of(self.folder / name) for name in (out, other))
        assert [line["step"] for line in found] == list(range(1, STEPS + 1))
        for ours, theirs in zip(found, wanted, strict=True):
            assert ours["loss"] == pytest.approx(theirs["loss"], abs=tolerance)
        assert found[-1]["val_loss"] == pytest.approx(wanted[-1]["val_loss"], abs=tolerance)

    def cut_short(self, out, copy):
        last = shutil.ignore_patterns(f"step_{STEPS:08}")
        shutil.copytree(self.folder / out, self.folder / copy, ignore=last)

    def weights(self, out):
        return load_file(self.folder / out / f"step_{STEPS:08}" / "model.safetensors")
