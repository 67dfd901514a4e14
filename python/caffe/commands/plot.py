"""Draws the curves of training, from the CSV file of train --metrics or from any Caffe log.

Example:
  caffe plot metrics.csv other/train.log --output=curves.png
"""

import argparse
import csv
import io
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._caffe import Error
from .._files import write_whole
from .._text import printable

Point = tuple[str, str, int, float]  # The value's name, its net, the iteration, and the value.
MOST_PANELS = 12

_NUMBER = r"([-+]?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?))"
_ITERATION = re.compile(
    rf"\bIteration (\d+)\b(?:.*, (?:(loss|lr) = {_NUMBER}|Testing net(?: \(#(\d+)\))?))?"
)
_OUTPUT = re.compile(rf"\b(Train|Test) (?:net output #\d+: (.*?) =|(score #\d+|loss):) {_NUMBER}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="one for each run")
    parser.add_argument(
        "--output", type=Path, help="a .png, .svg or .pdf; the default is the first FILE's .png"
    )


def _from_log(text: str) -> Iterator[Point]:
    iteration, test_net = 0, "test"
    outputs: dict[tuple[str, str], list[float]] = defaultdict(list)  # Since the last heading.
    for line in [*re.split("[\r\n]", text), "Iteration 0"]:
        if found := _OUTPUT.search(line):
            net = "train" if found[1] == "Train" else test_net
            name = "total loss" if found[3] == "loss" else found[2] or found[3]
            if (net, name) != ("train", "loss"):  # The heading has that, smoothed.
                outputs[name, net].append(float(found[4]))
        elif found := _ITERATION.search(line):
            for (name, net), values in outputs.items():
                for index, value in enumerate(values):
                    yield f"{name}[{index}]" if len(values) > 1 else name, net, iteration, value
            outputs.clear()
            iteration = int(found[1])
            test_net = f"test{int(found[4] or 0) or ''}"
            if found[2]:
                yield found[2], "train", iteration, float(found[3])


def _from_metrics(text: str, delimiter: str, path: Path) -> Iterator[Point]:
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
    try:
        next(rows)
        for row in filter(any, ([cell.strip() for cell in row] for row in rows)):
            iteration, _, net, name, value = row[:5]
            name = re.sub(r"^'(?=[-=+@\t])", "", name)
            yield name, net, int(float(iteration)), float(value.replace(",", "."))
    except (ValueError, OverflowError, csv.Error):
        if text.endswith("\n") or next(rows, None) is not None:  # Else it is still being written.
            raise Error(
                f"{path}:{rows.line_num}: expected an iteration, seconds, a net, a name and a value"
            ) from None


def read(path: Path) -> dict[str, dict[str, dict[int, float]]]:
    """Values by name, net and iteration. Where a run was resumed, the later ones count."""
    data = path.read_bytes()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # As PowerShell redirects.
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").lstrip()
    heading = re.match(r'"?iteration *"?([,;\t])', text, re.IGNORECASE)
    points = _from_metrics(text, heading[1], path) if heading else _from_log(text)
    curves: dict[str, dict[str, dict[int, float]]] = {}
    for name, net, iteration, value in points:
        curves.setdefault(name, {}).setdefault(net, {})[iteration] = value
    if not curves:
        raise Error(
            f"{path} has no values of training; give the file of --metrics, or the log, which "
            "caffe train writes to stderr (2> train.log) if the solver sets display"
        )
    return curves


@contextmanager
def drawing(path: Path, inches: tuple[float, float]) -> Iterator[Any]:
    """A figure, which is saved at the end."""
    import matplotlib
    from matplotlib.figure import Figure

    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Error(f"{path} must end in .png, .svg or .pdf")
    matplotlib.rcParams.update({"text.parse_math": False, "svg.fonttype": "none"})
    yield (figure := Figure(inches, dpi=120, layout="constrained"))
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower())
    write_whole(path, picture.getvalue())


def run(args: argparse.Namespace) -> None:
    from matplotlib.ticker import MaxNLocator

    runs = {path: read(path) for path in args.files}
    first = args.files[0]
    output = args.output or Path(re.sub(r"(?i)\.(csv|log|txt)$", "", str(first)) + ".png")
    names = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    names.sort(key=lambda name: (name.endswith("]"), name == "lr", name != "loss"))
    if len(names) > MOST_PANELS:
        print(f"Drawing the first {MOST_PANELS} of {len(names)} values", file=sys.stderr)
        del names[MOST_PANELS:]

    rows = -(-len(names) // 3)
    columns = -(-len(names) // rows)
    colors: dict[str, str] = {}  # A curve has the same in each panel.
    with drawing(output, (4.8 * columns, 3.6 * rows)) as figure:
        for place, name in enumerate(names, 1):
            panel = figure.add_subplot(
                rows, columns, place, title=printable(name), xlabel="iteration"
            )
            labels = []
            for path, curves in runs.items():
                for net, values in sorted(curves.get(name, {}).items(), reverse=True):
                    labels.append(f"{path}: {net}" if len(runs) > 1 else net)
                    color = colors.setdefault(labels[-1], f"C{len(colors)}")
                    style = "." if len(values) <= 50 else ""
                    panel.plot(*zip(*sorted(values.items())), color=color, marker=style)
            panel.legend(panel.get_lines(), map(printable, labels))
            panel.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
            panel.grid(alpha=0.3)
    print(f"Wrote {output}")
