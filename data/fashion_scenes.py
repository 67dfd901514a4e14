#!/usr/bin/env python3
"""Writes scenes of Fashion-MNIST's items, with boxes in VOC's XML and masks, for the tutorial."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot"
SIDE = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="gets scenes of the training set's items")
parser.add_argument("others", type=Path, help="gets scenes of the test set's")
parser.add_argument("--scenes", type=int, nargs=2, default=[3000, 300], help="for each folder")
parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
args = parser.parse_args()
if not (args.source / "t10k-images-idx3-ubyte.gz").exists():
    parser.error(f"{args.source} lacks the data set; install dataset-fashion-mnist")
random = np.random.default_rng(0)


def load(name: str, header: int) -> np.ndarray:
    return np.frombuffer(
        gzip.decompress((args.source / name).read_bytes()), np.uint8, offset=header
    )


def scene(items: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, str]:
    """Up to four tinted items that do not touch, on a dark and uneven background."""
    shades = Image.fromarray(random.integers(70, size=(4, 4, 3), dtype=np.uint8))
    pixels = np.array(shades.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    mask, taken, objects = np.zeros((SIDE, SIDE), np.uint8), np.zeros((SIDE, SIDE), bool), ""
    for index in random.integers(len(items), size=12):
        size = int(random.integers(32, 65))
        y, x = random.integers(SIDE - size + 1, size=2)
        square = np.s_[y : y + size, x : x + size]
        if taken[square].any() or objects.count("<object>") == 4:
            continue
        taken[square] = True
        item = np.asarray(Image.fromarray(items[index]).resize((size, size)))
        inside = item > 20
        pixels[square][inside] = (60 + 0.76 * item[inside, None]) * random.uniform(0.7, 1, 3)
        mask[square][inside] = labels[index] + 1
        rows, columns = np.nonzero(inside)
        objects += (
            f"<object><name>{CLASSES.split()[labels[index]]}</name><bndbox>"
            f"<xmin>{x + columns.min()}</xmin><ymin>{y + rows.min()}</ymin>"
            f"<xmax>{x + columns.max() + 1}</xmax><ymax>{y + rows.max() + 1}</ymax>"
            "</bndbox></object>\n"
        )
    return pixels, mask, f"<annotation>\n{objects}</annotation>\n"


for folder, part, count in zip((args.folder, args.others), ("train", "t10k"), args.scenes):
    items = load(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = load(f"{part}-labels-idx1-ubyte.gz", 8)
    for name in "images", "masks", "annotations":
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("\n".join(["background", *CLASSES.split(), ""]))
    for number in range(count):
        pixels, mask, xml = scene(items, labels)
        Image.fromarray(pixels).save(folder / f"images/{number}.jpg", quality=95)
        Image.fromarray(mask).save(folder / f"masks/{number}.png")
        (folder / f"annotations/{number}.xml").write_text(xml)
