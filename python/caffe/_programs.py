"""The commands of a wheel. Each runs the program of its name, which is a library there.

So a program's Python layers run in this interpreter, and no wheel links a libpython.
"""

import ctypes
import io
import os
import signal
import sys
from pathlib import Path

from . import commands


def main() -> int:
    name = Path(sys.argv[0]).name
    if name == "caffe" and sys.argv[1:2] and sys.argv[1] in commands.names():
        return commands.main(sys.argv[1:])
    if name in commands.names():
        return commands.main([name, *sys.argv[1:]])
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the end.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What a layer prints stays in order.
    words = (ctypes.c_char_p * (len(sys.argv) + 1))(*map(os.fsencode, sys.argv))
    program = ctypes.CDLL(str(Path(__file__).parent / "bin" / f"{name}.so"))
    return int(program.main(len(sys.argv), words))
