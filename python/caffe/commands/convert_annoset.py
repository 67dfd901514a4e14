"""Makes a database for SSD's AnnotatedData layer, from a list of pictures and their label files."""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from .. import _caffe, annotations
from .._caffe import Error
from ..annotations import Size, under, warn
from ..proto import caffe_pb2

READERS = {
    "xml": annotations.read_xml,
    "json": annotations.read_json,
    "txt": annotations.read_corners,
}
SWITCHES = {
    "check_label": "refuse a name that the label map has twice",
    "encoded": "store image files instead of pixels",
    "gray": "store grey pictures",
    "shuffle": "store them in random order",
    "check_size": "refuse pictures that differ in size",
}


def spell_out(word: str) -> str:
    """Gives a switch its value, as in gflags, so that it does not take the next word."""
    name = word.removeprefix("--")
    if name != word and name.removeprefix("no") in SWITCHES:
        return f"--{name.removeprefix('no')}={name in SWITCHES}"
    return word


def boolean(text: str) -> bool:
    return ("0", "1", "false", "true", "f", "t", "no", "yes", "n", "y").index(text.lower()) % 2 == 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("root", help="what is put before each path of the list")
    add("list", type=Path, help="lines of a picture and its label file, or its class's number")
    add("database")
    add("--anno_type", choices=["classification", "detection"], default="classification")
    add("--label_type", choices=READERS, default="xml")
    add("--label_map_file", default="", help="the names and numbers of the classes")
    add("--backend", choices=["lmdb", "leveldb"], default="lmdb")
    add("--encode_type", default="", help="such as jpg or png; it implies --encoded")
    add("--min_dim", type=int, default=0, help="enlarge the shorter side to this")
    add("--max_dim", type=int, default=0, help="but keep the longer one within this")
    for side in "height", "width":
        add(f"--resize_{side}", type=int, default=0)
    for name, meaning in SWITCHES.items():
        add(f"--{name}", type=boolean, default=False, metavar="BOOL", help=meaning)


def _read_labels(args: argparse.Namespace) -> dict[str, int]:
    if not args.label_map_file:
        raise Error("--anno_type=detection needs a --label_map_file")
    try:
        text = annotations.read_text(Path(args.label_map_file))
        items = text_format.Parse(text, caffe_pb2.LabelMap()).item
    except text_format.ParseError as error:
        raise Error(f"{args.label_map_file}:{error}") from None
    labels: dict[str, int] = {}
    for item in items:
        if args.check_label and item.name in labels:
            raise Error(f"{args.label_map_file} has the name {item.name!r} twice; remove one")
        labels[item.name] = item.label
    return {str(x.label): x.label for x in items} if args.label_type == "txt" else labels


def _stored_size(size: Size, args: argparse.Namespace) -> Size:
    if args.min_dim <= 0 and args.max_dim <= 0:
        given = args.resize_height, args.resize_width
        return given if min(given) > 0 else size
    scale = max(args.min_dim / min(size), 1)
    if 0 < args.max_dim < scale * max(size):
        scale = args.max_dim / max(size)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _datum(path: Path, size: Size, args: argparse.Namespace) -> Any:
    stored = _stored_size(size, args)
    own_type = path.suffix[1:].lower().replace("jpeg", "jpg")
    encoding = args.encode_type.lstrip(".").lower().replace("jpeg", "jpg")
    if encoding == own_type and stored == size and encoding:
        datum = caffe_pb2.Datum(data=path.read_bytes(), encoded=True)
    else:
        encoding = encoding or own_type * args.encoded
        content = _caffe.image_datum(str(path), *stored, not args.gray, encoding)
        datum = caffe_pb2.Datum.FromString(content)
    datum.channels, (datum.height, datum.width) = 1 if args.gray else 3, stored
    return datum


def run(args: argparse.Namespace) -> None:
    labels = _read_labels(args) if args.anno_type == "detection" else None
    pairs = annotations.read_pairs(args.list)
    if args.shuffle:
        random.shuffle(pairs)

    def convert(pair: tuple[str, str]) -> tuple[Size, bytes] | None:
        image, label_file = (under(args.root, name) for name in pair)
        if not (size := _caffe.image_size(str(image))):
            return None
        datum = _datum(image, size, args)
        size_stored = datum.height, datum.width
        if labels is None:
            with annotations.reading(args.list, "a list of classes; give --anno_type=detection"):
                datum.label = int(pair[1])
            return size_stored, caffe_pb2.AnnotatedDatum(datum=datum).SerializeToString()
        boxes = []
        if label_file.exists():
            boxes = READERS[args.label_type](label_file, size)
        else:
            warn(f"{label_file} does not exist, so {pair[0]} has no objects")
        for box in boxes:
            if box.name not in labels:
                raise Error(f"{label_file} has the class {box.name!r}; add it to the label map")
            annotations.check_box(box, label_file)
        return size_stored, annotations.annotated_datum(datum, [(labels[x.name], x) for x in boxes])

    def records() -> Iterator[tuple[bytes, bytes]]:
        sizes = []
        for number, converted in enumerate(annotations.in_parallel(convert, pairs)):
            if converted is None:
                continue
            sizes.append(converted[0])
            if args.check_size and sizes[-1] != sizes[0]:
                raise Error(f"{pairs[number][0]} has the size {sizes[-1]}, but others {sizes[0]}")
            yield annotations.record_key(number, pairs[number][0]), converted[1]
        if not sizes:
            raise Error(f"none of the pictures of {args.list} could be read under {args.root!r}")
        warn(f"Processed {len(sizes)} of {len(pairs)} files.")

    _caffe.write_database(args.backend, args.database, records())
