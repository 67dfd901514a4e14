"""The commands of the caffe program that are written in Python.

Each is a module with `add_arguments(parser)` and `run(args)`, whose docstring is its help and ends
with an example. The table of commands in tools/caffe.cpp has a row for each of its own. A module
may have a `spell_out(word)`, which rewrites each word before they are parsed.
"""

import contextlib
import importlib
import io
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence

from .._caffe import Error, drop_log_prefix, init_log
from .._parser import Parser, suggestion

_PACKAGES = {"google": "protobuf", "PIL": "pillow"}  # By the names of their modules.


class _Log(io.TextIOBase):
    """Standard error, unbuffered. A log that is closed or full is no failure."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="backslashreplace"))
        return len(text)

    def isatty(self) -> bool:
        return os.isatty(2)


def _explain(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        text = error.object[max(error.start - 20, 0) : error.end + 20]
        return f"the text {text!r} is not UTF-8; save the file that has it as UTF-8"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def main(words: Sequence[str]) -> int:
    """Runs the command that the first word names, and returns its exit status."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    init_log(1)
    if os.isatty(2):
        drop_log_prefix()
    with contextlib.redirect_stderr(_Log()):
        with contextlib.redirect_stdout(io.StringIO()) as results:
            status = _run(words)
        # Not through sys.stdout, whose buffer would fail again at exit, with status 120.
        try:
            with open(1, "w", errors="surrogateescape", closefd=False) as output:
                output.write(results.getvalue())
        except OSError as error:
            print(f"caffe: cannot write the results: {error.strerror}", file=sys.stderr)
            return 1
    return status


def _run(words: Sequence[str]) -> int:
    name = words[0] if words else ""
    try:
        if name not in names():
            advice = suggestion(name, names(), f"choose one of {', '.join(names())}")
            raise Error(f'there is no command "{name}"{advice}')
        command = importlib.import_module(f".{name}", __name__)
        parser = Parser(name, command.__doc__ or "")
        command.add_arguments(parser)
        # Like the rest of the program, take -flag for --flag.
        words = [re.sub(r"^-(?=[a-z]\w)", "--", word) for word in words[1:]]
        command.run(parser.parse([*map(getattr(command, "spell_out", str), words)]))
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        advice = f"install it: {sys.executable} -m pip install {_PACKAGES.get(module, module)}"
        is_explained = "PYTHONPATH" in str(error)  # That of a Python layer.
        print(f"caffe {name}: {error}", *[advice] * (not is_explained), sep="; ", file=sys.stderr)
    except (Error, OSError, UnicodeDecodeError) as error:
        print(f"caffe {name}: {_explain(error)}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except SystemExit:  # After --help.
        return 0
    else:
        return 0
    return 1
