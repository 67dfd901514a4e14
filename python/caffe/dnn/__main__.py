"""Runs a program with caffe.dnn installed in its cv2.

usage: python -m caffe.dnn SCRIPT [ARGUMENT...]
       python -m caffe.dnn -m MODULE [ARGUMENT...]
"""

import os
import runpy
import sys

from .patch import Arguments, install


def main(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return
    if words in ([], ["-m"]):
        sys.exit(__doc__)
    if words[0] != "-m" and not os.path.exists(words[0]):
        sys.exit(f'caffe.dnn: there is no script "{words[0]}"')
    install()
    if words[0] == "-m":
        sys.argv = Arguments(words[1:])
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = Arguments(words)
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))  # As for `python SCRIPT`.
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
