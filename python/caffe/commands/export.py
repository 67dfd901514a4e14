"""Writes a net and its weights as an ONNX model. Of a training file, it writes the inference net."""

import argparse
import sys
from pathlib import Path

from .._caffe import Error
from .._files import write_whole
from ..net import deploy


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise Error(f"--shape={text} is not sizes; write, say, 3,224,224") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="the net's prototxt file")
    add("--weights", default="", help="its weights: files separated by commas")
    add("--output", required=True, type=Path, help="the .onnx file to write")
    add("--shape", type=_sizes, default=[], metavar="C,H,W", help="the size of one input")
    add("--stage", default="", help="the net's stages, separated by commas")
    add("--level", type=int, default=0, help="the net's level")


def run(args: argparse.Namespace) -> None:
    from ..export import to_onnx

    files = [file for file in args.weights.split(",") if file]
    if args.output.is_file() and args.output.resolve().suffix.lower() != ".onnx":
        raise Error(
            f"--output={args.output} would replace a file of another kind; name a .onnx file"
        )
    if not args.output.parent.is_dir() or args.output.is_dir():
        raise Error(f"cannot write {args.output}: name a file in a folder that exists")
    stages = [stage for stage in args.stage.split(",") if stage]
    net = deploy(args.model, args.level, stages, args.shape)
    if net.params and not files:
        raise Error("this command needs --weights=FILE")
    for file in files:
        net.copy_from(file)
    net._native.warn_of_missing_weights()
    model = to_onnx(net)
    write_whole(args.output, model.SerializeToString())

    report = sys.stdout if args.output.is_file() else sys.stderr  # The model may be on stdout.
    print(f"Wrote {args.output}", file=report)
    for kind, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            sizes = (axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim)
            print(f"  {kind:7}{value.name}: [{', '.join(map(str, sizes))}]", file=report)
    for entry in model.metadata_props:
        print(
            f"  The caller applies the {entry.key}, to BGR pixels of 0 to 255: {entry.value}",
            file=report,
        )
