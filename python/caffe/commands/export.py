"""Writes a net and its weights as an ONNX model. Of a training file, it writes the inference net.

Example:
  caffe export --model=deploy.prototxt --weights=net.caffemodel --output=net.onnx
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from .._caffe import Error
from .._files import write_whole
from .._parser import comma_list
from ..net import Net, deploy
from ..predictor import Predictor
from ..proto import caffe_pb2


def sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise Error(f"--shape={text} is not sizes; write, say, 3,224,224") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="the net's prototxt file")
    add("--weights", default="", help="its weights: files separated by commas")
    add("--output", required=True, type=Path, help="the .onnx file to write")
    add("--shape", type=sizes, default=[], metavar="C,H,W", help="the size of one input")
    add("--stage", default="", help="the net's stages, separated by commas")
    add("--level", type=int, default=0, help="the net's level")
    add("--labels", default="", help="the classes' names; the default is as for classify")
    add("--preprocess", action="store_true", help="take raw B, G, R pictures of any size")
    add_preprocessing(parser)


def add_preprocessing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mean", help="a mean file, or values separated by commas, in place of the model's")
    add("--scale", type=float, help="a factor for the pixels, in place of the model's")
    add("--rgb", action="store_true", help="the net takes R, G, B")


def input_layer(net: Net, args: argparse.Namespace) -> Any:
    """With the preprocessing that the flags give."""
    layers = map(caffe_pb2.LayerParameter.FromString, net._native.layer_params())
    layer = next((x for x in layers if x.type == "Input"), caffe_pb2.LayerParameter())
    transform = layer.transform_param
    if args.mean:
        transform.ClearField("mean_file")
        try:
            transform.mean_value[:] = [float(word) for word in args.mean.split(",")]
        except ValueError:
            transform.mean_value[:], transform.mean_file = [], args.mean
    if args.scale:
        transform.scale = args.scale
    if args.rgb:
        layer.data_param.rgb = True
    return layer


def _predictor(args: argparse.Namespace, stages: list[str], layer: Any) -> Predictor | None:
    """It knows the classes' names and the net's task. There is none for a net of other inputs."""
    transform = layer.transform_param
    mean = transform.mean_file or transform.mean_value if args.preprocess else 0
    settings = {"shape": args.shape, "level": args.level, "stages": stages, "mean": mean}
    try:
        return Predictor(args.model, args.weights, labels=args.labels, **settings)
    except Error:
        if args.preprocess or args.labels:
            raise
        return None


def run(args: argparse.Namespace) -> None:
    from ..export import to_onnx

    files = comma_list(args.weights)
    if args.output.is_file() and args.output.resolve().suffix.lower() != ".onnx":
        raise Error(
            f"--output={args.output} would replace a file of another kind; name a .onnx file"
        )
    if not args.output.parent.is_dir() or args.output.is_dir():
        raise Error(f"cannot write {args.output}: name a file in a folder that exists")
    stages = comma_list(args.stage)
    net = deploy(args.model, args.level, stages, args.shape)
    if net.params and not files:
        raise Error("this command needs --weights=FILE")
    for file in files:
        net.copy_from(file)
    net._native.warn_of_missing_weights()
    layer = input_layer(net, args)
    predictor = _predictor(args, stages, layer)
    names = predictor.names if predictor else []
    names = [] if names == [f"class {label}" for label in range(len(names))] else names
    crops = predictor and predictor.task == "classify"
    model = to_onnx(net, names, ("crop" if crops else "whole") if args.preprocess else None, layer)
    write_whole(args.output, model.SerializeToString())

    report = sys.stdout if args.output.is_file() else sys.stderr  # The model may be on stdout.
    print(f"Wrote {args.output}", file=report)
    for kind, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            shape = (axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim)
            print(f"  {kind:7}{value.name}: [{', '.join(map(str, shape))}]", file=report)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if order := metadata.get("channel_order"):
        transform = metadata.get("transform_param")
        advice = f", after this transform_param: {transform}" if transform else ""
        print(f"  It takes {order} pixels of 0 to 255{advice}", file=report)
    if names:
        print(f"  Its metadata has the names of {len(names)} classes", file=report)
