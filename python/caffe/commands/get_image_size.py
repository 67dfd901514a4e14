"""Writes SSD's name_size_file: the bare name, height and width of each picture of a list."""

import argparse
import os
from pathlib import Path

from .. import _caffe, annotations
from .._caffe import Error
from .._files import write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", help="what is put before each path of the list")
    parser.add_argument("list", type=Path, help="as for convert_annoset")
    parser.add_argument("output")


def run(args: argparse.Namespace) -> None:
    def line(pair: tuple[str, str]) -> bytes:
        path = annotations.under(args.root, pair[0])
        if len(path.stem.split()) != 1:
            raise Error(f"a name_size_file cannot hold the name of {path}; remove its spaces")
        # Like convert_annoset, it skips a picture that cannot be read.
        size = _caffe.image_size(str(path))
        return b"%s %d %d\n" % (os.fsencode(path.stem), *size) if size else b""

    lines = b"".join(annotations.in_parallel(line, annotations.read_pairs(args.list)))
    if not lines:
        raise Error(f"none of the pictures of {args.list} could be read under {args.root!r}")
    write_whole(args.output, lines)
