"""The commands `kiln` and `train_gpt2cu`, which replace this process with the native program."""

import os
import signal
import sys
from pathlib import Path

from kiln._environment import PROGRAM, environment


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    # The program goes by the name that it was called by.
    name = "train_gpt2cu" if Path(sys.argv[0]).name == "train_gpt2cu" else "kiln"
    os.execve(PROGRAM, [name, *sys.argv[1:]], environment())


if __name__ == "__main__":
    main()
