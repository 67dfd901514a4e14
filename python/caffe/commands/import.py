"""Writes an ONNX model as a deploy.prototxt and its weights.

Example:
  caffe import model.onnx --output=model
"""  # noqa: N999 (The command's name.)

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from .. import zoo
from .._caffe import Error
from .._files import new_folder, require_room
from .._parser import positive
from ..importer import Imported, check, from_onnx, load
from ..importer.builder import Layer
from ..importer.source import declared_shapes
from ..proto import caffe_pb2
from .export import sizes

_MOST_ERROR = 1e-2  # Of the largest output. Rounding gives far less, even in a model of halves.
_MOST_IN_INT8 = 0.2  # Values that are rounded the other way add up to the whole error of int8.


def _named_sizes(text: str) -> tuple[str, list[int]]:
    name, _, numbers = text.rpartition(":")
    return name, sizes(numbers)


def _numbers(text: str) -> list[float]:
    try:
        return np.asarray_chkfinite([float(word) for word in text.split(",")]).tolist()  # type: ignore[no-any-return]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0.5,0.5,0.5") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="the .onnx file")
    add("--output", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    shape = {"type": _named_sizes, "action": "append", "default": [], "metavar": "[INPUT:]C,H,W"}
    add("--shape", **shape, help="the size of an input, if the model leaves it free")  # type: ignore[arg-type]
    add("--strict", action="store_true", help="write only the layers and fields of Caffe 1.0")
    add("--softmax", action="store_true", help="turn the scores into probabilities")
    add("--labels", type=Path, help="a file with the name of a class on each line")
    add("--imagenet", action="store_true", help="torchvision's preprocessing for ImageNet")
    add("--rgb", action="store_true", help="the model takes R, G, B")
    add(
        "--mean", type=_numbers, help="it takes (pixel - mean) * scale / std, of pixels of 0 to 255"
    )
    add("--scale", type=_numbers, help="see --mean")
    add("--std", type=_numbers, help="see --mean")
    add("--resize", type=positive, help="the shorter side of a picture, before the central crop")


def _preprocessing(args: argparse.Namespace, metadata: dict[str, str], shape: Any) -> Any:
    """The settings of the Input layer: those that `caffe export` stored, and then the flags'."""
    layer = caffe_pb2.LayerParameter()
    p = text_format.Parse(metadata.get("transform_param", ""), type(layer.transform_param)())
    if args.imagenet:
        p.mean_value[:], p.std_value[:] = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    p.mean_value[:], p.std_value[:] = args.mean or p.mean_value, args.std or p.std_value
    if args.scale:
        p.scale = args.scale[0]
    if args.rgb or args.imagenet or metadata.get("channel_order") == "RGB":
        layer.data_param.rgb = True
    if not p.ListFields() and not args.resize and not layer.data_param.rgb:
        return layer
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise Error(f"preprocessing needs an input of [N, 1 or 3, H, W], and not {list(shape)}")
    for flag, values in (("mean", p.mean_value), ("std", p.std_value)):
        if len(values) not in (0, 1, shape[1]):
            raise Error(
                f"--{flag} has {len(values)} values; give 1, or {shape[1]} for the channels"
            )
    if 0 in p.std_value or len(args.scale or []) > 1:
        raise Error("--scale is one number, and no value of --std can be 0")
    if args.resize and (shape[2] != shape[3] or args.resize < shape[2]):
        raise Error(f"--resize={args.resize} needs a square input no larger, not {list(shape[2:])}")
    if args.resize or (args.imagenet and shape[2] == shape[3]):
        p.resize, p.crop_size = args.resize or shape[2] * 8 // 7, shape[2]
    layer.transform_param.CopyFrom(p)
    return layer


def _preprocess_by_a_layer(imported: Imported, settings: Any) -> None:
    """Caffe 1.0 has no field for a deviation or for R, G, B, so a 1 x 1 convolution does all."""
    p, channels = settings.transform_param, next(iter(imported.inputs.values()))[1]
    gains = np.broadcast_to(p.scale / np.array(p.std_value or [1]), channels)
    weights = np.diag(gains)[:, :: -1 if settings.data_param.rgb else 1]
    imported.insert_after_input(
        "preprocess",
        [weights, -gains * np.array(p.mean_value or [0])],
        type="Convolution",
        param=[{"lr_mult": 0, "decay_mult": 0}] * 2,
        convolution_param={"num_output": channels, "kernel_size": [1]},
    )
    first = imported.layers[0].param
    if p.crop_size:
        first.transform_param.crop_size = p.crop_size
    if p.mean_file:
        first.transform_param.mean_file = p.mean_file


def _add_softmax(imported: Imported, model: Any) -> None:
    scores, *others = (x.name for x in model.graph.output)
    if others or any(x.param.type == "Softmax" and scores in x.param.top for x in imported.layers):
        raise Error("--softmax is for a model with one output, which is not yet a Softmax's")
    param = caffe_pb2.LayerParameter(name="prob", type="Softmax", bottom=[scores], top=["prob"])
    imported.layers.append(Layer(param, [], ""))


def _labels(args: argparse.Namespace, metadata: dict[str, str]) -> bytes:
    if args.labels:
        return Path(args.labels).read_bytes()
    names = json.loads(metadata.get("class_names", "[]"))
    return "".join(" ".join(str(name).splitlines()) + "\n" for name in names).encode()


def _checked(imported: Imported, path: Path, model: Any) -> list[str]:
    """What the user is told of the net."""
    net, inputs = imported.net(), check.random_inputs(imported.inputs)
    wanted = check.by_onnx_runtime(path, model, inputs)
    got = check.run(net, inputs)
    lines = [f"input  {name}: {list(shape)}" for name, shape in imported.inputs.items()]
    lines += [f"output {name}: {list(values.shape)}" for name, values in got.items()]
    is_quantised = any(layer.param.type == "Quantize" for layer in imported.layers)
    is_free = check.has_free_batch(net, imported.inputs, _MOST_IN_INT8 if is_quantised else 1e-3)
    batch = "may change" if is_free else "is fixed"
    size = "may change" if imported.has_free_size else "is fixed"
    lines.append(f"The batch {batch}, and the size {size}.")
    lines += ["It is quantised: run it with --precision=int8."] * is_quantised
    if isinstance(wanted, str):
        return [*lines, f"It is not checked, as {wanted}"]
    if (error := check.error_of(got, wanted)) > (_MOST_IN_INT8 if is_quantised else _MOST_ERROR):
        raise Error(f"the net differs from ONNX Runtime's by {error:.1e} of the largest output")
    return [*lines, f"It differs from ONNX Runtime by {error:.1e} of the largest output."]


def run(args: argparse.Namespace) -> None:
    require_room(args.output)
    try:
        model = load(args.model)
        first = next(iter(declared_shapes(model)))
        imported = from_onnx(model, {name or first: dims for name, dims in args.shape}, args.strict)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        settings = _preprocessing(args, metadata, imported.inputs[first])
        labels, report = _labels(args, metadata), _checked(imported, args.model, model)
        if args.softmax:
            _add_softmax(imported, model)
    except (text_format.ParseError, json.JSONDecodeError) as error:
        raise Error(f"{args.model}: its metadata is damaged: {error}") from None
    except Error as error:
        raise Error(f"{args.model}: {error}") from None
    if args.softmax:
        report.append("A Softmax turns that output into prob.")
    if not args.strict:
        imported.layers[0].param.MergeFrom(settings)
    elif settings.ListFields():
        _preprocess_by_a_layer(imported, settings)
        report.append("It takes B, G, R pixels of 0 to 255, and normalises them itself.")
    with new_folder(args.output) as draft:
        (draft / zoo.DEPLOY).write_text(imported.text(ascii(args.model.stem)[1:-1]), "utf-8")
        imported.net().save(draft / zoo.WEIGHTS)
        if labels:
            (draft / zoo.LABELS).write_bytes(labels)
    print(f"Wrote {args.output}: {len(imported.layers)} layers", *report, sep="\n  ")
