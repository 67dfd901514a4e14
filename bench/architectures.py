"""Writes forty nets of torchvision and timm as ONNX, with an input and PyTorch's output for each.

    python3 bench/architectures.py FOLDER [NAME...]

The weights are random. Every second net goes through the older exporter, and every third has a
free batch and size. bench/imports.py reads the folder.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from torch import nn

TORCHVISION = """
    resnet18 resnet50 resnext50_32x4d alexnet squeezenet1_1 googlenet inception_v3 densenet121
    mobilenet_v2 mobilenet_v3_small mobilenet_v3_large mnasnet1_0 shufflenet_v2_x1_0 efficientnet_b0
    efficientnet_v2_s regnet_x_400mf regnet_y_800mf convnext_tiny deeplabv3_mobilenet_v3_large
    lraspp_mobilenet_v3_large fcn_resnet50 r2plus1d_18 s3d
"""
TIMM = """
    tf_efficientnet_lite0 ghostnet_100 repvgg_a0 resnet26d seresnext26d_32x4d res2net50_26w_4s dla34
    hrnet_w18_small cspresnet50 convnextv2_atto resnet50_gn ecaresnet26t mixnet_s rexnet_100
    resnest14d mobilenetv4_conv_small
"""
NAMES = [*TORCHVISION.split(), *TIMM.split(), "detector"]
SHAPES = {
    "inception_v3": (1, 3, 299, 299),
    "r2plus1d_18": (1, 3, 8, 112, 112),
    "s3d": (1, 3, 16, 224, 224),
    "detector": (1, 3, 320, 320),
}


def unit(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        half = width // 2
        self.first, self.last = unit(inputs, width), unit(3 * half, width)
        self.inner = nn.Sequential(unit(half, half, 3), unit(half, half, 3))

    def forward(self, x: Any) -> Any:
        a, b = self.first(x).chunk(2, 1)
        return self.last(torch.cat([a, b, b + self.inner(b)], 1))


class Detector(nn.Module):
    """In the manner of YOLO: cross-stage blocks, pooling, a pyramid, and boxes from distributions."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = unit(3, 16, 3, 2)
        stages = (
            nn.Sequential(unit(n, 2 * n, 3, 2), CrossStage(2 * n, 2 * n)) for n in (16, 32, 64, 128)
        )
        self.stages, self.pooled = nn.ModuleList(stages), unit(768, 256)
        self.necks = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        heads = (nn.Sequential(unit(n, 64, 3), nn.Conv2d(64, 144, 1)) for n in (256, 128, 64))
        self.heads = nn.ModuleList(heads)

    def forward(self, x: Any) -> Any:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pools = [levels.pop()]
        for _ in range(2):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        maps = [self.pooled(torch.cat(pools, 1))]
        for neck in self.necks:
            grown = nn.functional.interpolate(maps[-1], scale_factor=2.0)
            maps.append(neck(torch.cat([grown, levels.pop()], 1)))
        cells = torch.cat([head(y).flatten(2) for head, y in zip(self.heads, maps)], 2)
        sides, scores = cells.split([64, 80], 1)
        shares = sides.view(len(x), 4, 16, -1).transpose(2, 1).softmax(1)
        before, after = (shares * torch.arange(16.0).view(1, 16, 1, 1)).sum(1).chunk(2, 1)
        grids = (torch.cartesian_prod(*(torch.arange(n) + 0.5 for n in y.shape[2:])) for y in maps)
        centres = torch.cat(list(grids)).T
        return torch.cat([centres + (after - before) / 2, before + after, scores.sigmoid()], 1)


def build(name: str) -> Any:
    if name == "detector":
        return Detector()
    if name in TIMM.split():
        return timm.create_model(name)
    if name.startswith(("deeplab", "lraspp", "fcn")):
        return torchvision.models.get_model(name, weights_backbone=None)
    has_sides = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "init_weights": False, "transform_input": True}
    return torchvision.models.get_model(name, **options if has_sides else {})


def write(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    net, x = build(name).eval(), torch.randn(SHAPES.get(name, (1, 3, 224, 224)))
    norms = [part for part in net.modules() if hasattr(part, "running_var")]
    for values in net.parameters():
        if values.squeeze().ndim == 1:  # Scales, shifts and biases, many of which start at 0.
            values += 0.2 * torch.rand_like(values)
    for norm in norms:
        norm.train().momentum = 1.0
    net(torch.cat([x, torch.randn_like(x)]))
    for norm in norms:
        norm.eval().running_var += 0.1 * norm.running_var.mean()
    y = net(x)
    folder.mkdir(parents=True, exist_ok=True)
    place = NAMES.index(name)
    free = {0: "batch", 2: "height", 3: "width"} if x.ndim == 4 else {0: "batch"}
    axes = {"x": free} if place % 6 == 0 else {"x": {0: "batch"}} if place % 6 == 3 else None
    path = folder / "net.onnx"
    torch.onnx.export(net, (x,), path, input_names=["x"], dynamo=place % 2 == 1, dynamic_axes=axes)
    np.savez(folder / "inputs.npz", x=x)
    np.save(folder / "output.npy", y["out"] if isinstance(y, dict) else y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    args = parser.parse_args()
    with torch.no_grad():
        for name in args.names:
            write(name, args.folder / name)


if __name__ == "__main__":
    main()
