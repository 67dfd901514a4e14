"""Folders of labelled pictures, in the layouts that data sets and labelling tools have."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from . import _caffe, annotations
from ._caffe import Error
from .annotations import Box, Size, warn

TASKS = "classify", "detect", "segment"
IGNORED = 255  # In a mask.

_PICTURES = {".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# The usual names of folders, and endings of files' names.
_IMAGES = re.compile(r"(jpeg)?images?|imgs?", re.IGNORECASE)
_LABELS = re.compile(
    r"masks?|labels?|annotations?|segmentationclass|trimaps|gt|xmls?", re.IGNORECASE
)
_MASK_ENDING = re.compile(r"[-_.](mask|label|seg|gt)$", re.IGNORECASE)
_VALIDATION = re.compile(r"val(id|idation)?\d*", re.IGNORECASE)
_TEST = re.compile(r"test(ing)?\d*", re.IGNORECASE)


@dataclass
class Sample:
    image: Path
    source: Path  # The file that has its mask or its boxes.
    split: str  # "train", "val" or "test".
    size: Size = (0, 0)
    boxes: list[Box] = field(default_factory=list)


@dataclass
class Dataset:
    task: str
    names: list[str]  # Of the classes. A detector's start with the background.
    samples: list[Sample]
    is_binary: bool = False  # The masks have only 0 and 255, which is then class 1.

    def mask(self, sample: Sample) -> NDArray[np.int64]:
        """The indices of a palette, or grey values, as ImagePairData reads them."""
        try:
            with Image.open(sample.source) as file:
                mask = np.atleast_3d(np.asarray(ImageOps.exif_transpose(file), np.int64))
        except (OSError, Image.DecompressionBombError) as error:
            raise Error(f"cannot read {sample.source}: {error}") from None
        if mask.shape[2] > 2:
            raise Error(
                f"{sample.source} has colours, where a mask has class numbers; "
                "save it as a PNG that is grey or has a palette"
            )
        return mask[:, :, 0] // (255 if self.is_binary else 1)

    def part(self, split: str) -> list[Sample]:
        return [sample for sample in self.samples if sample.split == split]


def _split(words: list[str]) -> str:
    if any(map(_VALIDATION.fullmatch, words)):
        return "val"
    return "test" if any(map(_TEST.fullmatch, words)) else "train"


class _Folder:
    """Its files at any depth, less hidden ones."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[Path] = []
        seen = set()
        for parent, folders, names in os.walk(root, followlinks=True):
            seen.add(os.path.realpath(parent))
            kept = (x for x in folders if os.path.realpath(os.path.join(parent, x)) not in seen)
            folders[:] = sorted(x for x in kept if not x.startswith((".", "__MACOSX")))
            self.files += [Path(parent, x) for x in sorted(names) if not x.startswith(".")]
        pictures = self.having(*_PICTURES)
        self.masks = [path for path in self.having(".png") if self._is_mask(path)]
        self.images = sorted({*pictures} - {*self.masks})

    def having(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def parents(self, path: Path) -> list[str]:
        return [*path.relative_to(self.root).parts[:-1]]

    def _is_mask(self, path: Path) -> bool:
        return bool(
            _MASK_ENDING.search(path.stem) or any(map(_LABELS.fullmatch, self.parents(path)))
        )

    def _key(self, path: Path) -> tuple[str, ...]:
        """What a picture's path and its label file's have in common."""
        folders = (
            x for x in self.parents(path) if not (_IMAGES.fullmatch(x) or _LABELS.fullmatch(x))
        )
        return *folders, _MASK_ENDING.sub("", path.stem)

    def pairs(self, label_files: list[Path]) -> list[Sample]:
        by_key = {self._key(path): path for path in label_files}
        return [
            Sample(image, by_key[key], _split(self.parents(image)))
            for image in self.images
            if (key := self._key(image)) in by_key
        ]

    def names(self) -> list[str]:
        """From the uppermost file that lists the classes, if any."""
        for path in sorted(self.files, key=lambda path: len(path.parts)):
            if path.name.lower() in ("classes.txt", "labels.txt") or path.suffix == ".names":
                lines = map(str.strip, annotations.read_text(path).splitlines())
                return [line for line in lines if line]
            if path.suffix in (".yaml", ".yml") and (names := _yaml_names(path)):
                return names
        return []


def _yaml_names(path: Path) -> list[str]:
    """YOLO's `names:`, as a list in brackets, or as lines of `- name` or of `0: name`."""
    pattern = r"^names:[ \t]*(?:\[([^]]*)\]|(?:#.*)?\r?\n((?:[ \t-].*\n?)+))"
    if not (found := re.search(pattern, annotations.read_text(path), re.MULTILINE)):
        return []
    if found[1] is not None:
        names = re.findall(r"""\s*("[^"]*"|'[^']*'|[^,\s][^,]*)""", found[1])
    else:
        names = re.findall(r"^\s*(?:-|\d+:) *(.*?)(?: #.*)?$", found[2], re.MULTILINE)
    return [name.strip().strip("'\"") for name in names]


def _measured(samples: list[Sample]) -> Iterator[Sample]:
    """Those whose pictures decode. The log names the others."""
    sizes = annotations.in_parallel(lambda sample: _caffe.image_size(str(sample.image)), samples)
    for sample, size in zip(samples, sizes):
        if size:
            sample.size = size
            yield sample


def _with_boxes(samples: list[Sample], names: list[str]) -> Dataset:
    """Without `names`, the classes are those of the boxes."""
    if (
        names
        and names[0].strip("_").lower() == "background"
        and all(box.name != names[0] for x in samples for box in x.boxes)
    ):
        names = names[1:]
    known = {*names}
    for sample in samples:
        for box in sample.boxes:
            if names and box.name not in known:
                raise Error(
                    f"{sample.source} has the class {box.name!r}, which the list of classes lacks; add it"
                )
        place = f"{sample.source} ({sample.image.name})"
        sample.boxes = [box for box in sample.boxes if annotations.check_box(box, place)]
    names = names or sorted({box.name for sample in samples for box in sample.boxes})
    return Dataset(
        "detect", ["__background__" if "background" in names else "background", *names], samples
    )


def _coco(folder: _Folder) -> Dataset | None:
    by_name = defaultdict(list)
    for image in folder.images:
        by_name[image.name].append(image)
    samples: list[Sample] = []
    categories: dict[str, None] = {}  # In order.
    for path in folder.having(".json"):
        text = annotations.read_text(path)
        if '"categories"' not in text or '"bbox"' not in text or "keypoints" in path.name:
            continue
        words = [*folder.parents(path), *re.split(r"[-_.]", path.stem)]
        with annotations.reading(path, "in COCO's form"):
            content, entries = json.loads(text), defaultdict(list)
            names = {one["id"]: str(one["name"]) for one in content["categories"]}
            for entry in content["annotations"]:
                entries[entry["image_id"]].append(entry)
            for image in content["images"]:
                name = Path(image["file_name"].replace("\\", "/"))
                if not (found := by_name[name.name]):
                    warn(f"Leaving out {name} of {path}, which is not in {folder.root}")
                    continue
                # Of several, the one whose folders the names of both have most of.
                best = max(found, key=lambda x: len({*folder.parents(x)} & {*words, *name.parts}))
                size, own = (image["height"], image["width"]), entries[image["id"]]
                if unknown := [x["category_id"] for x in own if x["category_id"] not in names]:
                    raise Error(f"{path} gives {name} the category {unknown[0]}, which it lacks")
                boxes = [annotations.coco_box(x, names[x["category_id"]], size) for x in own]
                samples.append(
                    Sample(best, path, _split(words + folder.parents(best)), size, boxes)
                )
            categories |= dict.fromkeys(names[key] for key in sorted(names))
    return _with_boxes([*_measured(samples)], [*categories]) if samples else None


def _voc(folder: _Folder) -> Dataset | None:
    if not (samples := folder.pairs(folder.having(".xml"))):
        return None
    _warn_of_unlabelled(folder, samples)
    samples = [*_measured(samples)]
    for sample in samples:
        sample.boxes = annotations.read_xml(sample.source, sample.size)
    return _with_boxes(samples, folder.names())


def _yolo(folder: _Folder) -> Dataset | None:
    """As is its custom, a picture without a label file has no objects."""
    labelled = {sample.image: sample for sample in folder.pairs(folder.having(".txt"))}
    starts = (annotations.read_text(x.source).split()[:1] for x in labelled.values())
    if not next((words[0].isdecimal() for words in starts if words), False):
        return None
    samples = [labelled.get(x) or Sample(x, x, _split(folder.parents(x))) for x in folder.images]
    for sample in labelled.values():
        sample.boxes = annotations.read_yolo(sample.source)
    labels = {int(box.name) for sample in samples for box in sample.boxes}
    names = folder.names() or [f"class {i + 1}" for i in range(min(max(labels) + 1, 10_000))]
    by_number = {str(number): name for number, name in enumerate(names)}
    for sample in samples:
        sample.boxes = [x._replace(name=by_number.get(x.name, x.name)) for x in sample.boxes]
    return _with_boxes([*_measured(samples)], names)


def _masks(folder: _Folder) -> Dataset | None:
    if not (samples := folder.pairs(folder.masks)):
        return None
    _warn_of_unlabelled(folder, samples)
    data = Dataset("segment", folder.names(), [*_measured(samples)])

    def classes_in(sample: Sample) -> list[int]:
        if (mask := data.mask(sample)).shape != sample.size:
            raise Error(f"{sample.source} has the size {mask.shape}, but its picture {sample.size}")
        labels = np.flatnonzero(np.bincount(mask.ravel()))
        if data.names and (unknown := [x for x in labels if len(data.names) <= x != IGNORED]):
            raise Error(
                f"{sample.source} has the class {unknown[0]}, but only {len(data.names)} have names; add it"
            )
        return [int(label) for label in labels]

    labels = {x for found in annotations.in_parallel(classes_in, data.samples) for x in found}
    data.is_binary = labels == {0, 255}
    count = max(labels - {IGNORED} | {1}) + 1
    data.names = data.names or [f"class {label}" for label in range(count)]
    return data


def _warn_of_unlabelled(folder: _Folder, samples: list[Sample]) -> None:
    if others := sorted({*folder.images} - {sample.image for sample in samples}):
        warn(f"Leaving out {len(others)} pictures that have no label file, such as {others[0]}")


_LAYOUTS: list[tuple[str, Callable[[_Folder], Dataset | None]]] = [
    ("detect", _coco),
    ("detect", _voc),
    ("detect", _yolo),
    ("segment", _masks),
]


def read(root: Path, task: str | None = None) -> Dataset | None:
    """The boxes or masks under a folder. None if it has neither, as class folders have not."""
    if not root.is_dir():
        raise Error(f"{root} is not a folder")
    if task == "classify":
        return None
    folder = _Folder(root)
    for kind, reader in _LAYOUTS:
        if task in (None, kind) and (data := reader(folder)):
            if not data.samples or len(data.names) < 2:
                raise Error(f"{root} has no picture that can be read and has an object")
            return data
    if task == "detect":
        raise Error(f"{root} has no boxes in VOC's XML, COCO's JSON or YOLO's text files")
    if task == "segment":
        raise Error(f"{root} has no masks; put PNG files named like the pictures in masks/")
    return None


def validation_folder(root: Path) -> Path | None:
    """That beside a folder train/ of class folders."""
    return next(
        (x for x in sorted(root.iterdir()) if x.is_dir() and _VALIDATION.fullmatch(x.name)), None
    )
