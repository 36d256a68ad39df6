"""Where the wheel's native code finds its libraries and files on this machine."""

import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).absolute().parent
PROGRAM = PACKAGE / "bin" / "kiln"
SYSTEM_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")


def nvidia_folders() -> list[Path]:
    """NVIDIA's wheels may be in any folder of sys.path, such as that of the system's PyTorch."""
    return [lib for site in sys.path for lib in sorted(Path(site).glob("nvidia/*/lib"))]


def certificates() -> str:
    """By default the wheel's libcurl would look in the folders of the machine that built it."""
    own = PACKAGE / "share" / "cacert.pem"
    return str(SYSTEM_CERTIFICATES if SYSTEM_CERTIFICATES.exists() else own)


def environment() -> dict[str, str]:
    """The user's variables, and those that the program needs beside them."""
    variables = dict(os.environ)
    folders = [*map(str, [PACKAGE / "lib", PACKAGE / "lib" / "kiln-libs", *nvidia_folders()])]
    folders += filter(None, [variables.get("LD_LIBRARY_PATH")])
    variables["LD_LIBRARY_PATH"] = ":".join(folders)
    variables.setdefault("KILN_CA_BUNDLE", certificates())
    variables.setdefault("OPENSSL_CONF", os.devnull)
    variables.setdefault("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo")
    return variables
