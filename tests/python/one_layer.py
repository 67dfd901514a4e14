"""Nets of one layer, with seeded inputs and weights."""

from pathlib import Path

import numpy as np

import caffe


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def one_layer(kind, body, *bottoms, tops=1, phase=caffe.TEST, after=""):
    """Its bottoms are x0, x1... and hold these arrays. Its tops are y0, y1..."""
    text = ""
    for i, x in enumerate(bottoms):
        shape = f"input_param {{ shape {{ dim: {list(np.shape(x))} }} }}"
        text += f'layer {{ name: "x{i}" type: "Input" top: "x{i}" {shape} }}\n'
    wires = [f'bottom: "x{i}"' for i in range(len(bottoms))] + [f'top: "y{i}"' for i in range(tops)]
    text += f'layer {{ name: "it" type: "{kind}" {" ".join(wires)} {body} }}\n'
    Path("net.prototxt").write_text(text + after)
    net = caffe.Net("net.prototxt", phase)
    for i, x in enumerate(bottoms):
        net.blobs[f"x{i}"].data[...] = x
    return net


def randomize(net):
    """Positive, since some are variances."""
    blobs = [blob for blobs in net.params.values() for blob in blobs]
    for seed, blob in enumerate(blobs):
        blob.data[...] = np.abs(normal(*blob.shape, seed=seed + 1)) * 0.5 + 0.1
    return [blob.data.copy() for blob in blobs]


def regions(count, images, size):
    """Some are inverted, and some reach outside the image."""
    random = np.random.default_rng(count)
    corners = random.uniform(-0.2 * size, 0.8 * size, (count, 2))
    ends = corners + random.uniform(-0.1 * size, 0.7 * size, (count, 2))
    return np.float32(np.c_[random.integers(images, size=count), corners, ends])


def priors(count):
    random = np.random.default_rng(count)
    low = random.uniform(0, 0.6, (count, 2))
    boxes = np.c_[low, low + random.uniform(0.2, 0.4, (count, 2))]
    return np.float32([[boxes.ravel(), np.tile([0.1, 0.1, 0.2, 0.2], count)]])
