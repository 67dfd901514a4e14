"""Times each kind of layer between two 1 x 1 convolutions, beside the same three in PyTorch.

    PYTHONPATH=build/python python3 bench/layers.py [--gpu] [--shape N C H W] [NAME ...]

The convolutions give a layer the layout and the neighbours that it has in a real net. A figure is
one training step. PyTorch is not compiled; on a GPU both use bf16 and a CUDA graph.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peers
import torch
from nets import FILLER, NETS, shape_of
from torch import Tensor, nn
from torch.nn import functional

import caffe

Case = tuple[str, Callable[[Tensor], Tensor]]


def layer(kind: str, body: str = "", bottoms: str = "a", top: str = "b") -> str:
    inputs = " ".join(f'bottom: "{name}"' for name in bottoms.split())
    return f'layer {{ name: "{top}" type: "{kind}" {inputs} top: "{top}" {body} }}\n'


def conv(n: int, settings: str, kind: str = "Convolution", x: str = "a", y: str = "b") -> str:
    return layer(kind, f"convolution_param {{ num_output: {n} {settings} {FILLER} }}", x, y)


def pool(settings: str) -> str:
    return layer("Pooling", f"pooling_param {{ {settings} }}")


def windows(c: int) -> dict[str, Case]:
    def grouped(groups: int, k: int, n: int = c, stride: int = 1, dilation: int = 1) -> Case:
        pad = dilation * (k // 2)
        text = f"kernel_size: {k} pad: {pad} stride: {stride} dilation: {dilation} group: {groups}"
        return conv(n, text), nn.Conv2d(c, n, k, stride, pad, dilation, groups)

    def up(groups: int, k: int, stride: int) -> Case:
        pad = (k - stride) // 2
        text = f"kernel_size: {k} pad: {pad} stride: {stride} group: {groups}"
        return conv(c, text, "Deconvolution"), nn.ConvTranspose2d(c, c, k, stride, pad, 0, groups)

    return {
        "depthwise-3": grouped(c, 3),
        "depthwise-7": grouped(c, 7),
        "depthwise-dilated": grouped(c, 3, dilation=2),
        "depthwise-doubled": grouped(c, 3, 2 * c),
        "groups-of-4": grouped(c // 4, 3),
        "strided": grouped(1, 3, stride=2),
        "deconvolution": up(1, 4, 2),
        "bilinear-deconvolution": up(c, 4, 2),
        "max-2": (pool("kernel_size: 2 stride: 2"), nn.MaxPool2d(2, ceil_mode=True)),
        "max-9": (pool("kernel_size: 9 pad: 4"), nn.MaxPool2d(9, 1, 4)),
        "average-3": (pool("pool: AVE kernel_size: 3 pad: 1"), nn.AvgPool2d(3, 1, 1)),
        "average-7": (pool("pool: AVE kernel_size: 7 stride: 7"), nn.AvgPool2d(7, ceil_mode=True)),
        "global-max": (pool("global_pooling: true"), lambda x: x.amax((2, 3), keepdim=True)),
        "im2col": (
            layer("Im2col", "convolution_param { kernel_size: 2 stride: 2 }"),
            nn.PixelUnshuffle(2),
        ),
    }


def normalizations(c: int) -> dict[str, Case]:
    def within(x: Tensor) -> Tensor:
        return x * (1 + functional.avg_pool2d(x * x, 3, 1, 1)) ** -0.75

    return {
        "batch-norm": (layer("BatchNorm"), nn.BatchNorm2d(c, affine=False)),
        "lrn": (layer("LRN"), nn.LocalResponseNorm(5)),
        "lrn-7": (layer("LRN", "lrn_param { local_size: 7 }"), nn.LocalResponseNorm(7)),
        "lrn-within": (
            layer("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
            within,
        ),
        "mvn": (layer("MVN"), functional.instance_norm),
        "mvn-across": (
            layer("MVN", "mvn_param { across_channels: true }"),
            partial(functional.group_norm, num_groups=1),
        ),
        "normalize": (
            layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
            functional.normalize,
        ),
        "softmax": (layer("Softmax"), nn.Softmax(1)),
    }


def elementwise(c: int) -> dict[str, Case]:
    other = layer("Sigmoid", top="s")
    return {
        "relu": (layer("ReLU"), nn.ReLU()),
        "prelu": (layer("PReLU"), nn.PReLU(c)),
        "elu": (layer("ELU"), nn.ELU()),
        "swish": (layer("Swish"), nn.SiLU()),
        "bnll": (layer("BNLL"), nn.Softplus()),
        "absval": (layer("AbsVal"), torch.abs),
        "power": (layer("Power", "power_param { power: 2 }"), torch.square),
        "dropout": (layer("Dropout"), nn.Dropout()),
        "maximum": (
            other + layer("Eltwise", "eltwise_param { operation: MAX }", "a s"),
            lambda x: torch.maximum(x, x.sigmoid()),
        ),
    }


def movements() -> dict[str, Case]:
    def permute(*order: int) -> Case:
        text = " ".join(f"order: {axis}" for axis in order)
        return layer("Permute", f"permute_param {{ {text} }}"), lambda x: x.permute(order)

    def resize(text: str, **settings: object) -> Case:
        return text, partial(functional.interpolate, scale_factor=2, **settings)

    halves = layer("Slice", 'top: "r"', top="l")
    return {
        "permute": permute(0, 1, 3, 2),
        "shuffle": (
            layer("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
            lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
        ),
        "interp": resize(layer("Interp", "interp_param { zoom_factor: 2 }"), mode="bilinear"),
        "upsample": resize(layer("Upsample", "upsample_param { scale: 2 }")),
        "reorg": (layer("Reorg", "reorg_param { stride: 2 }"), nn.PixelUnshuffle(2)),
        "tile": (layer("Tile", "tile_param { axis: 1 tiles: 2 }"), lambda x: x.repeat(1, 2, 1, 1)),
        "crop": (
            layer("Pooling", "pooling_param { kernel_size: 3 }", top="p")
            + layer("Crop", "crop_param { offset: 1 }", "a p"),
            lambda x: x[:, :, 1:-1, 1:-1],
        ),
        "maxout": (
            halves + layer("Eltwise", "eltwise_param { operation: MAX }", "l r"),
            lambda x: torch.maximum(*x.chunk(2, 1)),
        ),
    }


def doppio_step(text: str, shape: list[int]) -> peers.Step:
    net = (
        layer("Input", f"input_param {{ {shape_of(*shape)} }}", "", "x")
        + conv(shape[1], "kernel_size: 1", x="x", y="a")
        + text
        + conv(shape[1], "kernel_size: 1", x="b", y="y")
        + layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", "y", "mean")
        + layer("Reduction", "loss_weight: 1", "mean", "loss")
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "solver.prototxt")
        path.write_text(f'net_param {{ {net} }} base_lr: 1e-9 lr_policy: "fixed"')
        solver = caffe.SGDSolver(str(path))
    solver.net.blobs["x"].data[...] = torch.randn(shape).numpy()
    return partial(solver.step, 10)


def torch_step(op: Callable[[Tensor], Tensor], shape: list[int], gpu: bool) -> peers.Step:
    first = nn.Conv2d(shape[1], shape[1], 1)
    last = nn.Conv2d(op(torch.randn(2, *shape[1:])).shape[1], shape[1], 1)
    place = {"device": "cuda", "dtype": torch.bfloat16} if gpu else {}
    modules = nn.ModuleList(each for each in (first, op, last) if isinstance(each, nn.Module))
    modules.to(**place, memory_format=torch.channels_last)
    x = torch.randn(shape).to(**place, memory_format=torch.channels_last)

    def step() -> None:
        modules.zero_grad()
        last(op(first(x))).mean((2, 3)).sum().backward()

    return peers.graphed(step) if gpu else step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--shape", type=int, nargs=4, default=[32, 96, 56, 56])
    args = parser.parse_args()
    if args.gpu:
        caffe.set_mode_gpu()
        caffe.set_precision("bf16")
    c = args.shape[1]
    cases = windows(c) | normalizations(c) | elementwise(c) | movements()
    job = peers.Job("layer", NETS["lenet"], True, args.shape[0], "", args.gpu, 0)
    for name in args.names or cases:
        text, op = cases[name]
        ours = peers.step_ms(doppio_step(text, args.shape), job, 3, 0.02) / 10
        theirs = peers.step_ms(torch_step(op, args.shape, args.gpu), job, 3, 0.02)
        print(
            f"{name:24}{ours:9.3f} ms, PyTorch {theirs:9.3f} ms, {theirs / ours:.2f}x", flush=True
        )


if __name__ == "__main__":
    main()
