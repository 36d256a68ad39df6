"""Fetches sections of pins.ini into the user's cache, and prints each one's folder.

Usage: python3 toolchain/fetch.py SECTION...

A section that is there already needs no network. Only the standard library and pip are needed.
"""

import asyncio
import configparser
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln"
PINS = configparser.ConfigParser()
PINS.read(Path(__file__).with_name("pins.ini"), encoding="utf-8")


def fetch(section: str) -> Path:
    """Returns the section's folder, after filling it if its pins have changed."""
    [(registry, pins)] = PINS[section].items()
    folder = CACHE / section
    # The stamp is written last, so a fetch that was cut short starts again.
    stamp = folder / "pins.txt"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{section}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != pins:
            print(f"kiln: fetching {section} into {folder}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            packages = pins.strip().splitlines()
            if registry == "conda":
                asyncio.run(install_conda_packages(packages, folder))
            elif registry == "source":
                unpack_source(pins, folder)
            else:
                install_wheels(packages, folder)
            stamp.write_text(pins)
    return folder


def run_pip(command: str, *arguments: str) -> None:
    quiet = {"PIP_ROOT_USER_ACTION": "ignore", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    words = [sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *arguments]
    subprocess.run(words, check=True, stdout=sys.stderr, env=os.environ | quiet)


def install_wheels(requirements: list[str], folder: Path) -> None:
    # No extension that is tied to a version of Python is imported, so one version serves for all.
    options = ["--no-compile", "--only-binary=:all:", "--python-version=3.11"]
    run_pip("install", *options, "--target", str(folder), *requirements)


def unpack_source(requirement: str, folder: Path) -> None:
    name = requirement.partition("==")[0]
    with tempfile.TemporaryDirectory(dir=CACHE) as downloads:
        run_pip("download", f"--no-binary={name}", "--dest", downloads, requirement)
        [archive] = Path(downloads).iterdir()
        folder.mkdir()
        options = ["--strip-components=1", "--no-same-owner"]
        subprocess.run(["tar", "-xf", archive, "-C", folder, *options], check=True)


async def install_conda_packages(specs: list[str], folder: Path) -> None:
    sys.path.insert(0, str(fetch("installer")))
    import rattler

    with tempfile.TemporaryDirectory(dir=CACHE) as downloads:
        gateway = rattler.Gateway(cache_dir=Path(downloads, "index"))
        records = []
        for spec in specs:
            found = await gateway.query(
                ["conda-forge"], ["linux-64", "noarch"], [spec], recursive=False
            )
            builds = [record for platform in found for record in platform]
            if not builds:
                sys.exit(f"kiln: conda-forge has no package '{spec}'")
            records.append(max(builds, key=lambda record: (record.build_number, record.file_name)))
        packages = Path(downloads, "packages")
        await rattler.install(records, folder, cache_dir=packages, show_progress=False)
        # A package's licence is not among the files that it installs.
        for licenses in packages.glob("*/info/licenses"):
            shutil.copytree(licenses, folder / "licenses" / licenses.parents[1].name)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(fetch(name))
