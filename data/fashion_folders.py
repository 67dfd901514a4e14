#!/usr/bin/env python3
"""Writes Fashion-MNIST's 10,000 test pictures as class folders, for the tutorial."""

import argparse
import gzip
from pathlib import Path

from PIL import Image

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag boot"
SIDE = 28

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="gets the first pictures")
parser.add_argument("others", type=Path, help="gets the rest")
parser.add_argument("--first", type=int, default=3000)
parser.add_argument("--total", type=int, default=10000)
parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
args = parser.parse_args()
if not (args.source / "t10k-images-idx3-ubyte.gz").exists():
    parser.error(f"{args.source} lacks the data set; install dataset-fashion-mnist")

pixels = gzip.decompress((args.source / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
labels = gzip.decompress((args.source / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
for number, label in enumerate(labels[: args.total]):
    folder = (args.folder if number < args.first else args.others) / CLASSES.split()[label]
    folder.mkdir(parents=True, exist_ok=True)
    image = Image.frombytes("L", (SIDE, SIDE), pixels[number * SIDE**2 : (number + 1) * SIDE**2])
    image.save(folder / f"{number}.jpg", quality=95)
