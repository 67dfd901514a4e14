"""The wheel's commands: each starts the program of its name."""

import os
import signal
import sys
from pathlib import Path

from . import commands


def main() -> None:
    if Path(sys.argv[0]).stem == "caffe" and sys.argv[1:2] and sys.argv[1] in commands.names():
        sys.exit(commands.main(sys.argv[1:]))
    program = Path(__file__).parent / "bin" / Path(sys.argv[0]).name
    os.environ.setdefault("DOPPIO_PYTHON", sys.executable)  # For Python layers.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execv(program, sys.argv)
