"""Writes a model that runs in int8, with the ranges that its blobs have on some pictures.

Example:
  caffe quantize --model=deploy.prototxt --weights=net.caffemodel --output=int8 photos/
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from .. import _caffe, scoring, zoo
from .._caffe import Error
from .._files import new_folder, require_room
from .._parser import comma_list, positive
from .._prototxt import net_text
from .._text import printable
from ..net import Array, Net, deploy
from ..predictor import Finding, Prediction, Predictor
from ..quantization import Quantizer, Rounding
from .export import add_preprocessing, input_layer, sizes

_CLOSE = 0.98  # With this agreement, no layer is worth leaving wide.
_FEW = 24  # The pictures on which each layer is tried alone.
_MEASURES = {
    "classify": "of the top classes",
    "detect": "of the boxes",
    "segment": "of the pixels' classes",
    "arrays": "(1 less the outputs' relative error)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=Path, help="pictures like those it will see, or their folders")
    add("--model", required=True, help="the net's deploy or training file")
    add("--weights", required=True, help="its weights: files separated by commas")
    add("--output", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    add("--count", type=positive, default=300, help="the pictures to use; the default is 300")
    add("--agreement", type=float, default=0.9, help="the least with fp32; the default is 0.9")
    add("--force", action="store_true", help="write the model even if it agrees less")
    add("--gpu", type=int, help="the GPU that will run it; the default is the CPU")
    add("--shape", type=sizes, default=[], metavar="C,H,W", help="the size of one input")
    add("--labels", default="", help="the classes' names; the default is as for classify")
    add_preprocessing(parser)


def _pictures(words: Sequence[Path], count: int) -> tuple[list[Path], list[Path]]:
    """Some at random to measure the ranges on, and others to check the result on, if there are."""
    files = []
    for path in words:
        path.stat()
        files += sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    random.Random(0).shuffle(files)
    found = [*islice((x for x in files if _caffe.image_size(os.fspath(x))), 2 * count)]
    if not found:
        raise Error(f"there is no picture in {', '.join(map(str, words))}; give a few hundred")
    return found[:count], found[-count:]


def _loaded(model: Any, weights: Any, shape: Sequence[int]) -> Net:
    net = deploy(model, shape=shape, drop_losses=True)
    for file in comma_list(os.fspath(weights)):
        net.copy_from(file)
    return net


def _error(wide: Array, narrow: Array) -> tuple[float, float]:
    """The sums of squares of the difference and of the values. Proposals may differ in number."""
    if wide.shape != narrow.shape:
        return 0, 0
    return float(np.square(wide - narrow).sum()), float(np.square(wide).sum())


def _relative(sums: Any) -> float:
    return float(np.sqrt(sums[0] / max(sums[1], 1e-30)))


def _found_again(boxes: Sequence[Finding], others: Sequence[Finding]) -> list[bool]:
    """For each sure box: whether there is a like one, whose score may be a little lower."""

    def is_like(a: Finding, b: Finding) -> bool:
        overlap = scoring.box_overlaps(np.array([a.box]), np.array([b.box]))
        return a.label == b.label and overlap.item() >= 0.5

    return [any(is_like(box, other) for other in others) for box in boxes if box.score >= 0.5]


def _agreements(task: str, wide: Prediction, narrow: Prediction) -> Sequence[float]:
    if task == "classify":
        return [wide.findings[0].label == narrow.findings[0].label]
    if task == "segment":
        return [float(np.mean(wide.mask == narrow.mask))]
    first, second = wide.findings, narrow.findings
    return _found_again(first, second) + _found_again(second, first)


class Job:
    """It tries its models from files in a draft of the output."""

    def __init__(self, args: argparse.Namespace, draft: Path) -> None:
        self.args, self.model, self.weights = args, draft / zoo.DEPLOY, draft / zoo.WEIGHTS
        net = _loaded(args.model, args.weights, args.shape)
        if any(layer.type == "Quantize" for layer in net.layers):
            raise Error(f"{args.model} is quantised already; run it with --precision=int8")
        self.quantizer = Quantizer(net)
        if not self.quantizer.roundings:
            raise Error(f"{args.model} has no convolution or InnerProduct that int8 would speed up")
        first = next(x for x in self.quantizer.param.layer if x.type == "Input")
        first.transform_param.CopyFrom((given := input_layer(net, args)).transform_param)
        if not given.transform_param.ListFields():
            first.ClearField("transform_param")
        if given.transform_param.mean_file:
            first.transform_param.mean_file = os.path.abspath(given.transform_param.mean_file)
        if args.rgb:
            first.data_param.rgb = True
        self.heads = self.quantizer.heads()
        self.blobs = [*{x.blob for x in self.quantizer.roundings}, *self.heads, net.inputs[0]]
        self.wide = self._predictor(self.quantizer.definition([]), args.weights, "fp32", self.blobs)

    def _predictor(self, param: Any, weights: Any, precision: str, blobs: list[str]) -> Predictor:
        self.model.write_text(net_text(param), "utf-8")
        return Predictor(
            self.model,
            weights,
            gpu=self.args.gpu,
            precision=precision,
            arrays=blobs,
            threshold=0.25,
        )

    def passes(self, pictures: Sequence[Path]) -> Iterator[dict[str, Array]]:
        return (self.wide.predict(picture).arrays for picture in pictures)

    def write(self, kept: Collection[Rounding], pictures: Sequence[Path]) -> tuple[float, Any]:
        """Returns the agreement of that model with fp32, and the relative error of each blob."""
        param, weights = self.quantizer.stored(kept)
        self.weights.write_bytes(weights.SerializePartialToString())
        rounded = {x: x for x in self.blobs} | {x.blob: x.layer.top[0] for x in kept}
        narrow = self._predictor(param, self.weights, "int8", [*rounded.values()])
        sums = {name: np.zeros(2) for name in self.blobs}
        agreements: list[float] = []
        for picture in pictures:
            a, b = self.wide.predict(picture), narrow.predict(picture)
            agreements += _agreements(self.wide.task, a, b)
            for name, total in sums.items():
                total += _error(a.arrays[name], b.arrays[rounded[name]])
        errors = {name: _relative(total) for name, total in sums.items()}
        closeness = 1 - max(errors[name] for name in self.heads)
        return statistics.fmean(agreements or [closeness]), errors

    def harms(self, pictures: Sequence[Path]) -> dict[Rounding, float]:
        """The squared error that each rounding alone gives the heads."""
        wanted = [{x: blobs[x] for x in self.heads} for blobs in self.passes(pictures)]
        harms = {}
        for rounding in self.quantizer.roundings:
            param = self.quantizer.definition([rounding])
            predictor = self._predictor(param, self.args.weights, "int8", self.heads)
            got = [predictor.predict(picture).arrays for picture in pictures]
            sums = ([_error(a[x], b[x]) for a, b in zip(wanted, got)] for x in self.heads)
            harms[rounding] = sum(_relative(np.sum(each, axis=0)) ** 2 for each in sums)
        return harms


def _milliseconds(model: Any, weights: Any, precision: str, picture: Array, shape: Any) -> float:
    """The least time of a pass on one picture."""
    _caffe.set_precision(precision)
    net, times = _loaded(model, weights, shape), [np.inf]
    blob = net.blobs[net.inputs[0]]
    blob.reshape(1, *picture.shape[-3:])
    blob.data[...] = picture
    while len(times) < 4 or sum(times[2:]) < 0.5:
        start = time.perf_counter()
        net.forward()  # Its outputs come to the host, so a GPU has finished.
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def _choose(job: Job, pictures: Sequence[Path]) -> tuple[list[Rounding], float, Any]:
    """Leaves wide the layers that do far more harm than the rest, and then up to half of all."""
    kept = every = job.quantizer.roundings
    agreement, errors = job.write(kept, pictures)
    if agreement >= max(_CLOSE, job.args.agreement):
        return kept, agreement, errors
    harms = job.harms(pictures[:_FEW])
    worst_first = sorted(every, key=lambda x: -harms[x])
    wide = sum(harm > 4 * statistics.fmean(harms.values()) for harm in harms.values())
    while True:
        agreement, errors = job.write(kept := worst_first[wide:], pictures)
        if agreement >= job.args.agreement or wide >= len(every) // 2:
            return kept, agreement, errors
        wide = min(2 * wide + 1, len(every) // 2)


def _print_layers(every: Sequence[Rounding], kept: Collection[Rounding], errors: Any) -> None:
    rows = [("Layers", "Runs in", "Input's range", "Input's error")]
    for rounding in every:
        p = rounding.layer.quantize_param
        span = f"{-p.zero_point * p.scale:.3g} to {(255 - p.zero_point) * p.scale:.3g}"
        names = printable(
            ", ".join(layer.name for layer in rounding.readers + rounding.wide_readers)
        )
        names = names or f"The sum after {printable(rounding.blob)}"
        rows.append(
            (names, "int8" if rounding in kept else "fp32", span, f"{errors[rounding.blob]:.1%}")
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.agreement <= 1:
        raise Error(f"--agreement={args.agreement} must be a share from 0 to 1, such as 0.9")
    require_room(args.output)
    measured, checked = _pictures(args.images, args.count)
    if args.gpu is not None:
        _caffe.set_device(args.gpu)
        _caffe.set_mode_gpu()
    _caffe.set_precision("fp32")
    names = Predictor(args.model, args.weights, labels=args.labels, shape=args.shape, mean=0).names
    with new_folder(args.output) as draft:
        job = Job(args, draft)
        job.quantizer.calibrate(job.passes(measured), len(measured))
        kept, agreement, errors = _choose(job, checked)
        _print_layers(job.quantizer.roundings, kept, errors)
        print(f"\nError of the outputs: {max(errors[name] for name in job.heads):.1%}")
        measure = _MEASURES[job.wide.task]
        print(f"Agreement with fp32: {agreement:.1%} {measure}, on {len(checked)} pictures")
        if agreement < args.agreement and not args.force:
            raise Error(
                f"the agreement is {agreement:.1%}, under --agreement={args.agreement}, so nothing is "
                "written; give more pictures like the real ones, or --force"
            )
        if names and names[0] != "class 0":
            (draft / zoo.LABELS).write_text("".join(f"{name}\n" for name in names), "utf-8")
        picture = next(job.passes(checked))[job.blobs[-1]]
        before = _milliseconds(args.model, args.weights, "auto", picture, args.shape)
        after = _milliseconds(job.model, job.weights, "int8", picture, ())
        print(
            f"Time for one picture: {before:.3g} ms, and {after:.3g} in int8: {before / after:.2f}x"
        )
        old = sum(os.path.getsize(file) for file in comma_list(args.weights))
        print(f"Weights: {old / 1e6:.3g} MB, and {job.weights.stat().st_size / 1e6:.3g} in int8")
    print(f"Wrote {args.output}. Run it with --precision=int8")
