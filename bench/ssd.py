"""Times a training step of SSD300 in bf16 on a GPU, from a fixed batch and from an LMDB.

    PYTHONPATH=build/python python3 bench/ssd.py PHOTO.jpg [--peer]

The LMDB has the photograph, best of 500 x 375, with one to five random boxes in each record. With
--peer it times torchvision's ssd300_vgg16 instead. A figure is the quickest of three rounds.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from caffe import _caffe, annotations
from caffe.models import Name, Writer
from caffe.proto import caffe_pb2

BATCH, CLASSES, STEPS = 32, 21, 20
RANDOM = np.random.default_rng(0)


def random_boxes() -> np.ndarray:
    corners = RANDOM.uniform(0, 0.5, (RANDOM.integers(1, 6), 2))
    return np.hstack([corners, corners + RANDOM.uniform(0.1, 0.5, corners.shape)])


def ssd300(net: Writer) -> None:
    def conv(name: str, *sizes: int, **rest: Any) -> str:
        net.conv(name, *sizes, **rest)
        return net.relu()

    for stage, (width, count) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for number in range(1, count + 1):
            conv(f"conv{stage}_{number}", width, 3)
        net.pool(f"pool{stage}", *((2, 2) if stage < 5 else (3, 1)), pad=int(stage == 5))
    conv("fc6", 1024, 3, pad=6, dilation=6)
    maps = ["norm", conv("fc7", 1024, 1)]
    for stage, (width, stride) in enumerate([(256, 2), (128, 2), (128, 1), (128, 1)], 6):
        conv(f"conv{stage}_1", width, 1)
        maps.append(conv(f"conv{stage}_2", 2 * width, 3, stride, pad=stride - 1))
    norm = {"across_spatial": False, "channel_shared": False, "scale_filler": {"value": 20}}
    net.layer("Normalize", "norm", "conv4_3", norm_param=norm)
    sides = [30, 60, 111, 162, 213, 264, 315]
    for i, source in enumerate(maps):
        ratios = [2, 3] if i in (1, 2, 3) else [2]
        for name, count in ("offsets", 4), ("scores", CLASSES):
            net.conv(f"{name}{i}.map", (2 + 2 * len(ratios)) * count, 3, bottom=source)
            net.layer("Permute", f"{name}{i}.by_cell", permute_param={"order": [0, 2, 3, 1]})
            net.layer("Flatten", f"{name}{i}")
        param = {"min_size": sides[i], "max_size": sides[i + 1], "aspect_ratio": ratios}
        param["variance"] = [0.1, 0.1, 0.2, 0.2]
        net.layer("PriorBox", f"priors{i}", [source, "data"], prior_box_param=param)
    for name, axis in ("offsets", 1), ("scores", 1), ("priors", 2):
        net.layer("Concat", name, [f"{name}{i}" for i in range(6)], concat_param={"axis": axis})
    loss = {"num_classes": CLASSES, "code_type": Name("CENTER_SIZE")}
    net.layer(
        "MultiBoxLoss", "loss", ["offsets", "scores", "priors", "label"], multibox_loss_param=loss
    )


def add_database(net: Writer, photograph: bytes) -> None:
    datum = caffe_pb2.Datum(data=photograph, encoded=True)
    boxes = ([(1, annotations.Box("", (*box,))) for box in random_boxes()] for _ in range(500))
    records = ((b"%08d" % i, annotations.annotated_datum(datum, x)) for i, x in enumerate(boxes))
    _caffe.write_database("lmdb", "db", records)
    colors = {f"{x}_prob": 0.5 for x in ("brightness", "contrast", "saturation", "hue")}
    colors |= {
        "brightness_delta": 32,
        "hue_delta": 18,
        "contrast_lower": 0.5,
        "contrast_upper": 1.5,
    }
    transform = {
        "mirror": True,
        "mean_value": [104, 117, 123],
        "scale": 0.017,
        "resize_param": {"height": 300, "width": 300, "interp_mode": [1, 2, 3, 4, 5]},
        "distort_param": colors | {"saturation_lower": 0.5, "saturation_upper": 1.5},
        "expand_param": {"prob": 0.5, "max_expand_ratio": 4},
        "emit_constraint": {"emit_type": Name("CENTER")},
    }
    window = {"min_scale": 0.3, "min_aspect_ratio": 0.5, "max_aspect_ratio": 2}
    limits = [{"min_jaccard_overlap": x / 10} for x in range(1, 10, 2)] + [
        {"max_jaccard_overlap": 1}
    ]
    samplers = [
        {"sampler": window, "sample_constraint": x, "max_sample": 1, "max_trials": 50}
        for x in limits
    ]
    net.layer(
        "AnnotatedData",
        "data",
        [],
        ["data", "label"],
        data_param={"source": "db", "batch_size": BATCH},
        transform_param=transform,
        annotated_data_param={"batch_sampler": [{"max_sample": 1}, *samplers]},
    )


def report(name: str, steps: Callable[[], object]) -> None:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        steps()
        times.append((time.perf_counter() - start) / STEPS)
    print(f"{name}: {min(times[1:]) * 1e3:.2f} ms a step of {BATCH}", flush=True)


def time_doppio(photograph: bytes | None) -> None:
    net = Writer()
    rows = np.array([[i, 1, 0, *box, 0] for i in range(BATCH) for box in random_boxes()])
    if photograph:
        add_database(net, photograph)
    else:
        shapes = [{"dim": [BATCH, 3, 300, 300]}, {"dim": [1, 1, *rows.shape]}]
        net.layer("Input", "data", [], ["data", "label"], input_param={"shape": shapes})
    ssd300(net)
    Path("net").write_text(net.text)
    Path("solver").write_text(
        'net: "net" base_lr: 1e-6 momentum: 0.9 weight_decay: 5e-4 lr_policy: "fixed"'
    )
    solver = caffe.get_solver("solver")
    if not photograph:
        solver.net.blobs["data"].data[...] = RANDOM.uniform(-2, 2, (BATCH, 3, 300, 300))
        solver.net.blobs["label"].data[...] = rows
    report("From an LMDB" if photograph else "From a fixed batch", lambda: solver.step(STEPS))


def time_peer() -> None:
    import torch
    from torchvision.models.detection import ssd300_vgg16

    torch.backends.cudnn.benchmark = True
    model = ssd300_vgg16(weights=None, weights_backbone=None, num_classes=CLASSES)
    model = model.cuda().to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, 0.9, weight_decay=5e-4, fused=True)
    images = [*torch.rand(BATCH, 3, 300, 300, device="cuda")]
    boxes = [torch.tensor(random_boxes() * 300).float().cuda() for _ in images]
    targets = [{"boxes": x, "labels": torch.ones(len(x)).long().cuda()} for x in boxes]

    def steps() -> None:
        for _ in range(STEPS):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.stack([*model(images, targets).values()]).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()

    report("torchvision, eager and channels-last", steps)
    # Its matching and loss loop over the pictures in Python, with shapes that vary.
    model.backbone.compile()
    model.head.compile()
    report("With its backbone and head compiled", steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    if options.peer:
        return time_peer()
    photograph = options.photograph.read_bytes()
    caffe.init_log(2)
    caffe.set_mode_gpu()
    caffe.set_precision("bf16")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        time_doppio(None)
        time_doppio(photograph)


if __name__ == "__main__":
    main()
