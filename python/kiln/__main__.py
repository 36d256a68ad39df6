"""The commands `kiln` and `train_gpt2cu`, which replace this process with the native program."""

import os
import signal
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SYSTEM_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")


def environment() -> dict[str, str]:
    """The user's, and what the wheel's libraries need to find their files on this machine."""
    variables = dict(os.environ)
    folders = [str(PACKAGE / "lib"), str(PACKAGE / "lib" / "kiln-libs")]
    # NVIDIA's wheels may be in any folder of sys.path, such as that of the system's PyTorch.
    folders += [str(lib) for site in sys.path for lib in sorted(Path(site).glob("nvidia/*/lib"))]
    folders += filter(None, [variables.get("LD_LIBRARY_PATH")])
    variables["LD_LIBRARY_PATH"] = ":".join(folders)
    # By default these libraries would look in the folders of the machine that built the wheel.
    if not any(map(variables.get, ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE"])):
        own = PACKAGE / "share" / "cacert.pem"
        variables["CURL_CA_BUNDLE"] = str(
            SYSTEM_CERTIFICATES if SYSTEM_CERTIFICATES.exists() else own
        )
    variables.setdefault("OPENSSL_CONF", os.devnull)
    variables.setdefault("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo")
    return variables


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    # The program goes by the name that it was called by.
    name = "train_gpt2cu" if Path(sys.argv[0]).name == "train_gpt2cu" else "kiln"
    os.execve(PACKAGE / "bin" / "kiln", [name, *sys.argv[1:]], environment())


if __name__ == "__main__":
    main()
