import json
import os
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("KILN_BUILD", Path(__file__).parents[2] / "build")).resolve()


class Kiln:
    """Runs the program as a user would."""

    probe = BUILD / "tests" / "kiln_probe"

    def run(self, *args, status=0, **options):
        command = [BUILD / "kiln", *map(str, args)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=600, **options
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *args, status=0):
        return json.loads(self.run(*args, "--json", status=status).stdout)


@pytest.fixture(scope="session")
def kiln():
    return Kiln()


@pytest.fixture(scope="session")
def gpu():
    tiny = "layers=1,heads=1,channels=8,context=1,vocab=2"
    command = [BUILD / "kiln", "verify", "--model", tiny, "--device", "cuda", "--precision", "fp32"]
    message = subprocess.run(command, capture_output=True, text=True).stderr
    if "no usable GPU" in message:
        (pytest.fail if "KILN_REQUIRE_GPU" in os.environ else pytest.skip)(message.strip())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param
