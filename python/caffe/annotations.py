"""The files that hold one picture's boxes, and the databases that SSD trains from."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from xml.etree import ElementTree

from ._caffe import Error
from .proto import caffe_pb2

Size = tuple[int, int]  # Height and width.
Item = TypeVar("Item")
Result = TypeVar("Result")


class Box(NamedTuple):
    name: str  # Of its class. Text files have only a number.
    sides: tuple[float, ...]  # x1, y1, x2 and y2, as shares of the picture.
    difficult: bool = False
    crowd: bool = False  # COCO's: a region of many objects, which is difficult too.


def warn(text: str) -> None:
    print(text, file=sys.stderr)


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """In order, and only a few ahead of the caller."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for first in range(0, len(items), 256):
            yield from threads.map(work, items[first : first + 256])
            if sys.stderr.isatty():
                print(f"Reading images: {first}/{len(items)}\r", end="", file=sys.stderr)
    if sys.stderr.isatty():
        print("\033[K", end="", file=sys.stderr, flush=True)


def read_text(path: Path) -> str:
    content = path.read_bytes()
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    return content.decode("utf-16" if is_wide else "utf-8-sig", "surrogateescape")


@contextmanager
def reading(path: Path, wanted: str) -> Iterator[None]:
    """Names the file in what its parser raises."""
    try:
        yield
    except (ElementTree.ParseError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise Error(f"{path} is not {wanted}: {cause}") from None


def in_shares(sides: Iterable[Any], size: Sequence[float]) -> tuple[float, ...]:
    x1, y1, x2, y2 = numbers = [float(side) for side in sides]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"a box has the sides {numbers}")
    return x1 / size[1], y1 / size[0], x2 / size[1], y2 / size[0]


def read_xml(path: Path, size: Size) -> list[Box]:
    """PASCAL VOC's. `size` serves if the file has none."""

    def field(element: ElementTree.Element, name: str) -> str:
        if (text := element.findtext(name)) is None:
            raise KeyError(name)
        return text.strip()

    with reading(path, "an annotation in VOC's XML"):
        root = ElementTree.parse(path).getroot()
        stated = [float(root.findtext(f"size/{side}") or 0) for side in ("height", "width")]
        return [
            Box(
                field(one, "name"),
                in_shares(
                    (field(one, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")),
                    stated if min(stated) > 0 else size,
                ),
                one.findtext("difficult", "").strip() == "1",
            )
            for one in root.findall("object")
        ]


def coco_box(entry: Any, name: str, size: Sequence[float]) -> Box:
    x, y, width, height = entry["bbox"]
    is_crowd = bool(entry.get("iscrowd"))
    return Box(name, in_shares((x, y, x + width, y + height), size), is_crowd, is_crowd)


def read_json(path: Path, size: Size) -> list[Box]:
    """One picture's part of COCO, as SSD's scripts split it. The names are the categories' ids."""
    with reading(path, "one picture's annotations in JSON"):
        content = json.loads(read_text(path))
        image = content.get("image", {})
        size = image.get("height", size[0]), image.get("width", size[1])
        return [coco_box(x, str(x["category_id"]), size) for x in content.get("annotation", [])]


def _rows(path: Path) -> list[list[str]]:
    rows = [line.replace(",", " ").split() for line in read_text(path).splitlines()]
    return [row for row in rows if row]


def read_corners(path: Path, size: Size) -> list[Box]:
    with reading(path, "lines of a class, xmin, ymin, xmax and ymax"):
        return [Box(str(int(row[0])), in_shares(row[1:], size)) for row in _rows(path)]


def read_yolo(path: Path) -> list[Box]:
    boxes = []
    with reading(path, "YOLO's lines of a class, a centre, a width and a height"):
        for label, *rest in _rows(path):
            x, y, width, height = map(float, rest)
            sides = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            boxes.append(Box(str(int(label)), in_shares(sides, (1, 1))))
    return boxes


def check_box(box: Box, place: object) -> bool:
    """Warns of what is wrong with it. Returns whether it has any area in its picture."""
    x1, y1, x2, y2 = (min(max(side, 0), 1) for side in box.sides)
    has_area = x1 < x2 and y1 < y2
    if not has_area or min(box.sides) < -1e-4 or max(box.sides) > 1 + 1e-4:
        fault = "reaches outside its picture" if has_area else "has no area in its picture"
        warn(f"{place}: a box of class {box.name!r} {fault}")
    return has_area


def annotated_datum(datum: Any, boxes: Iterable[tuple[int, Box]]) -> bytes:
    """Each box comes with the number of its class."""
    record = caffe_pb2.AnnotatedDatum(datum=datum, type=caffe_pb2.AnnotatedDatum.BBOX)
    record.datum.label = -1
    groups: dict[int, Any] = {}
    for label, box in boxes:
        if label not in groups:
            groups[label] = record.annotation_group.add(group_label=label)
        sides = dict(zip(("xmin", "ymin", "xmax", "ymax"), box.sides))
        annotations = groups[label].annotation
        annotations.add(instance_id=len(annotations), bbox=sides | {"difficult": box.difficult})
    return bytes(record.SerializeToString())


def record_key(number: int, name: str) -> bytes:
    return (b"%08d_%s" % (number, os.fsencode(name)))[:511]  # LMDB's limit.


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """Lines of a picture and one more word, or of two names with a tab between them."""
    pairs = []
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        words = line.split("\t") if line.count("\t") == 1 else line.rsplit(None, 1)
        if len(words) == 1:
            raise Error(f"{path}:{number}: {line!r} is not a picture and its label or label file")
        if words:
            pairs.append((words[0].strip(), words[1].strip()))
    if not pairs:
        raise Error(f"{path} lists no pictures")
    return pairs


def under(root: str, name: str) -> Path:
    """As in Caffe, the root is a prefix; but a folder needs no slash."""
    return Path(root + "/" * os.path.isdir(root) + name)
