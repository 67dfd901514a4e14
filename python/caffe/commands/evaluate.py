"""Scores a classifier, a detector or a segmenter on a folder of labelled pictures.

Example:
  caffe evaluate --model=deploy.prototxt --weights=net.caffemodel --plot=confusion.png others
"""

import argparse
import csv
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import _caffe, datasets, scoring
from .._caffe import Error
from .._text import printable
from ..annotations import warn
from ..predictor import Prediction, Predictor
from ..scoring import Array
from .plot import drawing

MOST_IN_MATRIX = 30  # Classes. The table and the plot leave out a larger matrix's names.


@dataclass
class Report:
    summary: dict[str, float]
    columns: dict[str, Array]  # A value for each class.
    cases: list[tuple[float, Path, str]]  # How bad each is, its picture, and why.
    matrix: Array | None = None  # Of confusion.
    curves: Array | None = None  # For each class, the precision at 101 recalls.


def numbers(text: str) -> list[float]:
    return [float(word) for word in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a folder, in any layout that caffe init takes")
    add("--model", required=True, help="a deploy or a training file")
    add("--weights", default="", help="its weights: files separated by commas")
    add(
        "--format",
        choices=["table", "csv", "json"],
        default="table",
        help="table, which is the default, csv or json",
    )
    add("--worst", type=int, default=10, help="the worst pictures to list; the default is 10")
    add("--plot", type=Path, help="a .png, .svg or .pdf of the confusion or the precision")
    add("--gpu", type=int, help="the GPU to use; the default is the CPU")
    for name in "precision", "labels", "blob", "mean":
        add(f"--{name}", default="", help="as for classify")
    add("--scale", type=float, help="as for classify")
    add("--shape", type=numbers, default=(), help="as for classify")
    add("--rgb", action="store_true", help="as for classify")


def _predictions(predictor: Predictor, paths: Sequence[Path]) -> Iterator[Prediction]:
    step = 16 if predictor.task == "segment" else 4 * predictor.batch_size
    for first in range(0, len(paths), step):
        if sys.stderr.isatty():
            print(f"Evaluating: {first}/{len(paths)}\r", end="", file=sys.stderr)
        yield from predictor.predict_all(paths[first : first + step])
    if sys.stderr.isatty():
        print("\033[K", end="", file=sys.stderr)


def _labels_of(names: Sequence[str], predictor: Predictor) -> dict[str, int]:
    """The model's number for each class of the data. One without names goes by numbers."""
    labels = {name: label for label, name in enumerate(predictor.names)}
    if predictor.names[0] == "class 0":
        labels |= {x: int(x) for x in names if x.isdecimal() and int(x) < len(predictor.names)}
    labels |= {name: labels[printable(name)] for name in names if printable(name) in labels}
    if unknown := [name for name in names if name not in labels]:
        raise Error(
            f"the data has the class {unknown[0]!r}, which is not among the model's "
            f"{len(predictor.names)}; give --labels a file with their names, in the model's order"
        )
    return labels


def _classify(predictor: Predictor, root: Path) -> Report:
    if (root / "train").is_dir():
        root = datasets.validation_folder(root) or root
    classes, images, _ = _caffe.read_class_folders(os.fspath(root), None, 0)
    names = [printable(os.fsdecode(name)).strip() for name in classes]
    labels, count = _labels_of(names, predictor), len(predictor.names)
    paths = [root / os.fsdecode(path) for path, _ in images]
    truths, guesses, among_five, cases = [], [], [], []
    for path, (_, folder), prediction in zip(paths, images, _predictions(predictor, paths)):
        if prediction.error:
            warn(f"Leaving out {prediction.error}")
            continue
        truth, best = labels[names[folder]], prediction.findings[0]
        truths.append(truth)
        guesses.append(best.label)
        among_five.append(any(one.label == truth for one in prediction.findings))
        if best.label != truth:
            cases.append(
                (best.score, path, f"{names[folder]} taken for {best.name} ({best.score:.2f})")
            )
    if not truths:
        raise Error(f"none of the pictures of {root} could be read")
    matrix = scoring.confusion(np.array(truths), np.array(guesses), count)
    summary = {"images": len(truths), "accuracy": matrix.trace() / len(truths)}
    if count > 5:
        summary["top-5 accuracy"] = np.mean(among_five)
    columns = {
        "images": matrix.sum(1),
        "recall": scoring.ratio(matrix.diagonal(), matrix.sum(1)),
        "precision": scoring.ratio(matrix.diagonal(), matrix.sum(0)),
    }
    return Report(summary, columns, cases, matrix)


def _results(
    predictor: Predictor, data: datasets.Dataset
) -> Iterator[tuple[datasets.Sample, Prediction]]:
    """Of a data set that has parts, that for validation."""
    samples = data.part("val") or data.samples
    for sample, prediction in zip(samples, _predictions(predictor, [x.image for x in samples])):
        if prediction.error:
            raise Error(prediction.error)
        yield sample, prediction


def _detect(predictor: Predictor, data: datasets.Dataset) -> Report:
    used = sorted({box.name for sample in data.samples for box in sample.boxes})
    labels = _labels_of(data.names if predictor.names[0] == "class 0" else used, predictor)
    scores, cases = scoring.BoxScores(len(predictor.names)), []
    for sample, prediction in _results(predictor, data):
        findings, mistakes = prediction.findings, 0
        sides = np.tile([prediction.width, prediction.height], 2)
        for label in {labels[box.name] for box in sample.boxes} | {x.label for x in findings}:
            found = [(x.score, *(x.box or ())) for x in findings if x.label == label]
            own = [
                (*x.sides, x.difficult, x.crowd) for x in sample.boxes if labels[x.name] == label
            ]
            truths = np.reshape(own, (-1, 6))
            ignored, crowds = truths[:, 4:].T > 0
            mistakes += scores.add(
                label, np.reshape(found, (-1, 5)), truths[:, :4] * sides, ignored, crowds
            )
        cases.append((float(mistakes), sample.image, f"{mistakes} missed or false boxes"))
    curves = np.array([scores.precisions(label) for label in range(len(predictor.names))])
    columns = {"boxes": scores.totals, "AP50": curves[:, 0].mean(1), "AP50-95": curves.mean((1, 2))}
    summary = {
        "images": len(cases),
        **{f"m{x}": scoring.mean(columns[x]) for x in ("AP50", "AP50-95")},
    }
    return Report(summary, columns, cases, curves=curves[:, 0])


def _segment(predictor: Predictor, data: datasets.Dataset) -> Report:
    count = len(predictor.names)
    if len(data.names) > count:
        raise Error(f"the masks have {len(data.names)} classes, but the model has {count}")
    if predictor.names[0] == "class 0":
        predictor.names[: len(data.names)] = data.names
    matrix, cases = np.zeros((count, count), np.int64), []
    for sample, prediction in _results(predictor, data):
        mask = data.mask(sample)
        counted = mask != datasets.IGNORED
        own = scoring.confusion(mask[counted], np.asarray(prediction.mask)[counted], count)
        matrix += own
        score = scoring.mean(scoring.intersection_over_union(own))
        cases.append((1 - score, sample.image, f"mean IoU {score:.3f}"))
    columns = {"pixels": matrix.sum(1), "IoU": scoring.intersection_over_union(matrix)}
    summary = {
        "images": len(cases),
        "mIoU": scoring.mean(columns["IoU"]),
        "pixel accuracy": float(scoring.ratio(matrix.trace(), matrix.sum())),
    }
    return Report(summary, columns, cases, matrix)


def _plain(value: Any) -> Any:
    value = np.asarray(value).item()
    return None if np.isnan(value) else value


def _print_table(rows: Sequence[Sequence[Any]]) -> None:
    cells = [
        [
            f"{x:.4f}" if isinstance(x, float) else "-" if x is None else printable(str(x))
            for x in row
        ]
        for row in rows
    ]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    for row in cells:
        print(row[0].ljust(first), *map(str.rjust, row[1:], widths), sep="  ")
    print()


def _print(report: Report, names: list[str], worst: int, form: str) -> None:
    """Of the classes, those that the data has or that were predicted."""
    known = ~np.isnan([*report.columns.values()][1:])
    labels = np.flatnonzero(known.any(0))
    heading = ["class", *report.columns]
    rows = [[names[i], *(_plain(column[i]) for column in report.columns.values())] for i in labels]
    summary = {name: _plain(value) for name, value in report.summary.items()}
    cases = sorted((x for x in report.cases if x[0] > 0), key=lambda x: -x[0])[: max(worst, 0)]
    matrix = None if report.matrix is None else report.matrix[np.ix_(labels, labels)].tolist()
    if form == "json":
        result = summary | {
            "classes": [dict(zip(heading, row)) for row in rows],
            "worst": [{"image": str(path), "why": why} for _, path, why in cases],
        }
        print(json.dumps(result | ({"confusion": matrix} if matrix else {})))
    elif form == "csv":
        for row in rows:  # A spreadsheet must not take a name for a formula.
            row[0] = "'" * row[0].startswith(("=", "+", "-", "@", "\t", "\r")) + row[0]
        csv.writer(sys.stdout, lineterminator="\n").writerows([heading, *rows])
    else:
        _print_table([*summary.items()])
        _print_table([heading, *rows])
        if matrix and len(labels) <= MOST_IN_MATRIX:
            numbered = [[f"{i} {names[i]}", *row] for i, row in zip(labels, matrix)]
            _print_table([["true \\ predicted", *labels], *numbered])
        for _, path, why in cases:
            print(printable(f"{path}: {why}"))


def _plot(report: Report, names: list[str], path: Path) -> None:
    with drawing(path, (8, 7)) as figure:
        axes = figure.subplots()
        if report.curves is not None:
            labels = np.flatnonzero(report.columns["boxes"])
            lines = axes.plot(np.linspace(0, 1, 101), report.curves[labels].T)
            axes.set(xlabel="recall", ylabel="precision at an IoU of 0.5", ylim=(0, 1.02))
            if len(labels) <= MOST_IN_MATRIX:
                axes.legend(lines, [names[label] for label in labels])
        if report.matrix is not None:
            shares = scoring.ratio(report.matrix, report.matrix.sum(1, keepdims=True))
            figure.colorbar(axes.imshow(shares, vmin=0, vmax=1), label="share of the true class")
            axes.set(xlabel="predicted", ylabel="true")
            if len(names) <= MOST_IN_MATRIX:
                axes.set_xticks(range(len(names)), names, rotation=90)
                axes.set_yticks(range(len(names)), names)


def run(args: argparse.Namespace) -> None:
    try:
        mean = numbers(args.mean)
    except ValueError:
        mean = args.mean or []
    passed = {x: getattr(args, x) for x in ("gpu", "precision", "labels", "blob", "scale", "rgb")}
    shape = [int(size) for size in args.shape]
    predictor = Predictor(
        args.model, args.weights, mean=mean, shape=shape, threshold=0, keep_going=True, **passed
    )
    if predictor.task not in datasets.TASKS:
        raise Error("the net gives no classes, boxes or masks; choose its result with --blob")
    if data := datasets.read(args.data, predictor.task):
        report = (_detect if data.task == "detect" else _segment)(predictor, data)
    else:
        report = _classify(predictor, args.data)
    _print(report, predictor.names, args.worst, args.format)
    if args.plot:
        _plot(report, [*map(printable, predictor.names)], args.plot)
