"""Builds the PyTorch module that a careful PyTorch user would write for a benchmark prototxt."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

Message = dict[str, list[Any]]


def parse(text: str) -> Message:
    def message(tokens: Iterator[str]) -> Message:
        fields: Message = {}
        for key in tokens:
            if key == "}":
                break
            value = next(tokens)
            fields.setdefault(key, []).append(message(tokens) if value == "{" else value.strip('"'))
        return fields

    return message(iter(re.findall(r'"[^"]*"|[{}]|[^\s{}:]+', text)))


class Sum(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b


class Lrn(nn.LocalResponseNorm):
    """PyTorch has no 16-bit LRN on the CPU."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x if x.is_cuda else x.float()).to(x.dtype)


class Gate(nn.Module):
    def forward(self, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return x * gate[:, :, None, None]


class Lstm(nn.LSTM):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[0]


class SwapFirstAxes(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.transpose(0, 1)


class Concat(nn.Module):
    def forward(self, *parts: torch.Tensor) -> torch.Tensor:
        return torch.cat(parts, 1)


def module_for(layer: Message, x: torch.Tensor) -> nn.Module | None:
    """None for a layer that PyTorch does not have apart: Scale is part of its BatchNorm."""
    param: Message = next((v[0] for k, v in layer.items() if k.endswith("_param")), {})

    def get(key: str, default: int = 0) -> int:
        return int(param.get(key, [default])[0])

    def extent(key: str, default: int = 0) -> int | tuple[int, int]:
        stem = key.removesuffix("_size")
        return (get(f"{stem}_h"), get(f"{stem}_w")) if f"{stem}_h" in param else get(key, default)

    window = (extent("kernel_size"), extent("stride", 1), extent("pad"))
    match layer["type"][0]:
        case "Convolution" | "Deconvolution" as kind:
            conv = getattr(
                nn, f"Conv{'Transpose' if kind == 'Deconvolution' else ''}{x.dim() - 2}d"
            )
            more = {"groups": get("group", 1), "dilation": get("dilation", 1)}
            return conv(
                x.shape[1],
                get("num_output"),
                *window,
                **more,
                bias=param.get("bias_term") != ["false"],
            )
        case "InnerProduct":
            return nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), get("num_output")))
        case "Pooling" if "global_pooling" in param:
            return nn.AdaptiveAvgPool2d(1)
        case "Pooling" if x.dim() == 5:
            return nn.MaxPool3d(*window, ceil_mode=True)
        case "Pooling":
            return (nn.MaxPool2d if param["pool"] == ["MAX"] else nn.AvgPool2d)(
                *window, ceil_mode=True
            )
        case "ReLU":
            slope = float(param.get("negative_slope", [0])[0])
            return nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(inplace=True)
        case "PReLU":
            return nn.PReLU(x.shape[1])
        case "Swish":
            return nn.SiLU()
        case "ELU":
            return nn.ELU()
        case "ReLU6":
            return nn.ReLU6()
        case "Sigmoid":
            return nn.Sigmoid()
        case "TanH":
            return nn.Tanh()
        case "Scale" if len(layer["bottom"]) == 2:
            return Gate()
        case "Permute":
            return SwapFirstAxes()
        case "LSTM":
            return Lstm(x.shape[2], get("num_output"))
        case "LRN":
            return Lrn(get("local_size"))
        case "Dropout":
            return nn.Dropout()
        case "BatchNorm":
            return {2: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[x.dim()](x.shape[1])
        case "Eltwise":
            return Sum()
        case "Concat":
            return Concat()
        case "Softmax":
            return nn.Softmax(1)
        case "Scale" | "SoftmaxWithLoss" | "EuclideanLoss" | "Silence" | "Input" | "DummyData":
            return None
        case kind:
            raise ValueError(f"no PyTorch counterpart for layer type {kind}")


class TorchNet(nn.Module):
    """Returns logits for a training net. For inference, BatchNorm is folded into its convolution."""

    def __init__(self, prototxt: str, image: tuple[int, ...], train: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.wires: list[tuple[list[str], str]] = []
        blobs = {"data": torch.zeros(1, *image)}
        for layer in parse(prototxt)["layer"]:
            bottoms = [name for name in layer.get("bottom", []) if name in blobs] or ["data"]
            module = module_for(layer, blobs[bottoms[0]])
            if module is None:
                continue
            top = layer["top"][0]
            module.eval()
            foldable = isinstance(module, nn.BatchNorm2d) and bottoms == [top] and not train
            if foldable and isinstance(self.layers[-1], nn.Conv2d):
                self.layers[-1] = nn.utils.fuse_conv_bn_eval(self.layers[-1], module)
                continue
            with torch.no_grad():
                blobs[top] = module(*(blobs[b] for b in bottoms))
            self.layers.append(module)
            self.wires.append((bottoms, top))
        self.train(train)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        blobs = {"data": x}
        for module, (bottoms, top) in zip(self.layers, self.wires):
            x = blobs[top] = module(*(blobs[b] for b in bottoms))
        return x
