"""Measures the input pipeline. See docs/performance.md.

input.py TOOLS lmdb SHARED_BENCH FASHION_MNIST   on a GPU: a step from an LMDB, and from DummyData
input.py TOOLS jpeg PHOTO...                     images/s from JPEG files, beside PyTorch's loader
input.py TOOLS resnet SHARED_BENCH PHOTO...      on a GPU: ResNet-50's step from JPEG files
input.py TOOLS convert CAFFE_1_0_BIN PHOTO...    convert_imageset, beside that of Caffe 1.0
"""

import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image

GPU = ["--gpu=0", "--precision=bf16"] if shutil.which("nvidia-smi") else []
MEAN = "mean_value: [104, 117, 123] scale: 0.017"


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, check=False)
    if done.returncode:
        sys.exit(done.stderr.decode()[-2000:])
    return done.stderr.decode()


def step_seconds(tools: Path, net: str, steps: int) -> float:
    """The median of five rounds of that many steps, after one to warm up."""
    Path("net").write_text(net)
    Path("solver").write_text(
        "net: 'net' base_lr: 1e-7 lr_policy: 'fixed' momentum: 0.9 weight_decay: 5e-4 "
        f"display: {steps} max_iter: {6 * steps + 1} snapshot_after_train: false"
    )
    log = run(tools / "caffe", "train", "--solver=solver", *GPU)
    stamps = re.findall(r" (\d+):(\d+):([\d.]+) .*\] Iteration \d+ \(", log)
    seconds = [3600 * int(h) + 60 * int(m) + float(s) for h, m, s in stamps[1:]]
    return statistics.median(later - earlier for earlier, later in pairwise(seconds)) / steps


def write_jpegs(photos: list[Image.Image], size: tuple[int, int], files: int, lines: int) -> None:
    """Parts of the photographs, in the folder `images` and in `list`."""
    Path("images/all").mkdir(parents=True)
    choose = random.Random(1)
    for number in range(files):
        photo = photos[number % len(photos)]
        left, top = (choose.randrange(side // 8) for side in photo.size)
        part = photo.resize(size, box=(left, top, *photo.size))
        part.save(f"images/all/{number}.jpg", quality=90)
    Path("list").write_text("".join(f"all/{i % files}.jpg {i % 10}\n" for i in range(lines)))
    total = sum(path.stat().st_size for path in Path("images/all").iterdir())
    print(f"{files} JPEGs of {size[0]} x {size[1]}, {total / files / 1000:.0f} kB each")


def lmdb(tools: Path, bench: Path, fashion: Path) -> None:
    sys.path.insert(0, str(bench))
    from nets import NETS

    write_jpegs([Image.effect_noise((400, 400), 60).convert("RGB")], (256, 256), 64, 8192)
    run(tools / "convert_imageset", "images", "list", "large")
    idx = [next(fashion.glob(f"t10k-{kind}*")) for kind in ("images", "labels")]
    run(tools / "convert_mnist_data", *idx, "small")
    for name, steps, source, transform in [
        ("lenet", 2000, "small", "scale: 0.004"),
        ("alexnet", 50, "large", f"crop_size: 227 mirror: true {MEAN}"),
        ("resnet50", 12, "large", f"crop_size: 224 mirror: true {MEAN}"),
    ]:
        batch = NETS[name].gpu_batch
        dummy = NETS[name].prototxt(batch, train=True)
        data = (
            "layer { type: 'Data' top: ['data', 'label'] "
            f"data_param {{ source: '{source}' batch_size: {batch} shuffle: true }} "
            f"transform_param {{ {transform} }} }}\n"
        )
        ideal = step_seconds(tools, dummy, steps)
        real = step_seconds(tools, data + dummy.partition("\n")[2], steps)
        print(
            f"{name}: DummyData {ideal * 1e3:.4g} ms, LMDB {real * 1e3:.4g} ms, {ideal / real:.1%}"
        )


def jpeg_layer(batch: int) -> str:
    return (
        "layer { type: 'ImageData' top: ['data', 'label'] "
        f"image_data_param {{ source: 'images' batch_size: {batch} }} "
        f"transform_param {{ random_resized_crop {{}} crop_size: 224 mirror: true {MEAN} }} }}\n"
    )


def resnet(tools: Path, bench: Path, photos: list[Image.Image]) -> None:
    sys.path.insert(0, str(bench))
    from nets import NETS

    write_jpegs(photos, (500, 375), 256, 256)
    batch, cores = NETS["resnet50"].gpu_batch, len(os.sched_getaffinity(0))
    dummy = NETS["resnet50"].prototxt(batch, train=True)
    ideal = step_seconds(tools, dummy, 20)
    real = step_seconds(tools, jpeg_layer(batch) + dummy.partition("\n")[2], 20)
    print(
        f"{cores} cores: DummyData {ideal * 1e3:.4g} ms, JPEG {real * 1e3:.4g} ms, {ideal / real:.1%}"
    )


def loader_rate(batch: int, count: int, **dataset: Any) -> float:
    import torch
    from torchvision.datasets import ImageFolder

    cores = len(os.sched_getaffinity(0))
    folder = ImageFolder("images", **dataset)
    folder.samples *= count // len(folder)
    loader = torch.utils.data.DataLoader(
        folder, batch, shuffle=True, num_workers=cores, pin_memory=bool(GPU)
    )
    stamps = [time.perf_counter() for _ in loader]
    # Workers finish in waves. The first wave, with their start, is left out.
    return batch * (len(stamps) - cores) / (stamps[-1] - stamps[cores - 1])


def jpeg(tools: Path, photos: list[Image.Image]) -> None:
    import torch
    from torchvision import io, transforms
    from torchvision.transforms import v2

    batch, cores = 128, len(os.sched_getaffinity(0))
    write_jpegs(photos, (500, 375), 256, 256)
    net = jpeg_layer(batch) + (
        "layer { type: 'Silence' bottom: 'label' } "
        "layer { type: 'Reduction' bottom: 'data' top: 'sum' }"
    )
    ours = batch / step_seconds(tools, net, 3 * cores)
    print(f"Doppio on {cores} cores: {ours:.0f} images/s")
    moments = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    usual = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(*moments),
    ]
    as_bytes = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    as_floats = [*as_bytes, v2.ToDtype(torch.float32, scale=True), v2.Normalize(*moments)]
    for name, dataset in {
        "Pillow": {"transform": transforms.Compose(usual)},
        "v2": {"transform": v2.Compose(as_floats), "loader": io.decode_image},
        "v2, left as bytes": {"transform": v2.Compose(as_bytes), "loader": io.decode_image},
    }.items():
        rate = loader_rate(batch, 8 * cores * batch, **dataset)
        print(f"DataLoader, {name}: {rate:.0f} images/s; Doppio is {ours / rate:.2f}x")


def convert(tools: Path, caffe_1_0: Path, photos: list[Image.Image]) -> None:
    write_jpegs(photos, (500, 375), 256, 3000)
    seconds: dict[Path, list[float]] = {caffe_1_0: [], tools: []}
    for folder in [*seconds] * 3:
        start = time.perf_counter()
        sizes = ["--resize_width=256", "--resize_height=256"]
        run(folder / "convert_imageset", *sizes, "images/", "list", "db")
        seconds[folder].append(time.perf_counter() - start)
        shutil.rmtree("db")
    theirs, ours = map(statistics.median, seconds.values())
    print(f"Caffe 1.0 {theirs:.2f} s, Doppio {ours:.2f} s, {theirs / ours:.2f}x")


def main() -> None:
    if len(sys.argv) < 4 or sys.argv[2] not in ("lmdb", "jpeg", "resnet", "convert"):
        sys.exit(__doc__)
    job = sys.argv.pop(2)
    tools, *paths = (Path(word).absolute() for word in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if job == "lmdb":
            lmdb(tools, *paths)
        elif job == "jpeg":
            jpeg(tools, [Image.open(path).convert("RGB") for path in paths])
        else:
            photos = [Image.open(path).convert("RGB") for path in paths[1:]]
            (resnet if job == "resnet" else convert)(tools, paths[0], photos)


if __name__ == "__main__":
    main()
