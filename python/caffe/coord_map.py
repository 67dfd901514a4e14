"""How positions in one top of a NetSpec correspond to those in another.

A map (axis, a, b) takes x to a * x + b on the axes from `axis` on, which is None for any.
"""

from typing import Any, TypeAlias

import numpy as np

from .net_spec import Function, Top, layers

Map: TypeAlias = tuple[int | None, Any, Any]

PASS_THROUGH_LAYERS = [
    "AbsVal", "BatchNorm", "Bias", "BNLL", "Clip", "Dropout", "Eltwise", "ELU", "Exp", "Log", "LRN",
    "MVN", "Power", "PReLU", "ReLU", "Scale", "Sigmoid", "Split", "Swish", "TanH", "Threshold",
]  # fmt: skip


class UndefinedMapException(Exception):
    """The layer does not keep positions."""


class CropError(ValueError, AssertionError):
    """No Crop layer lines two tops up. Caffe's programs catch AssertionError."""


class AxisMismatchException(Exception):
    """The maps are of different axes."""


def conv_params(fn: Function) -> tuple[int, Any, Any, Any]:
    """The channel axis, stride, extent of the kernel, and pad."""
    fields = fn.params.get("convolution_param") or fn.params.get("pooling_param") or fn.params

    def sizes(name: str, stem: str, default: int) -> Any:
        if f"{stem}_h" in fields:
            return np.array([fields[f"{stem}_h"], fields[f"{stem}_w"]])
        return np.array(fields.get(name, default), ndmin=1)

    if fields.get("global_pooling"):
        raise UndefinedMapException("global pooling does not keep positions")
    extent = (sizes("kernel_size", "kernel", 1) - 1) * sizes("dilation", "dilation", 1) + 1
    return fields.get("axis", 1), sizes("stride", "stride", 1), extent, sizes("pad", "pad", 0)


def crop_params(fn: Function) -> tuple[int, Any]:
    """The first cropped axis, and the offsets."""
    fields = fn.params.get("crop_param", fn.params)
    return fields.get("axis", 2), np.array(fields.get("offset", 0), ndmin=1)


def coord_map(fn: Function) -> Map:
    """From a layer's bottom to its top."""
    if fn.type_name in ("Convolution", "Pooling", "Im2col", "Deconvolution"):
        axis, stride, extent, pad = conv_params(fn)
        to_bottom = axis, stride, (extent - 1) / 2 - pad
        return to_bottom if fn.type_name == "Deconvolution" else inverse(to_bottom)
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if fn.type_name in PASS_THROUGH_LAYERS:
        return None, 1, 0
    raise UndefinedMapException(f"a {fn.type_name} layer does not keep positions")


def compose(base_map: Map, next_map: Map) -> Map:
    """x to base_map(next_map(x))."""
    (axis, a, b), (next_axis, next_a, next_b) = base_map, next_map
    if None not in (axis, next_axis) and axis != next_axis:
        raise AxisMismatchException(f"the layers work on axes {axis} and {next_axis}")
    return next_axis if axis is None else axis, a * next_a, a * next_b + b


def inverse(coord_map: Map) -> Map:
    axis, a, b = coord_map
    return axis, 1 / a, -b / a


def _maps_to(top: Top) -> dict[Top, Map]:
    """From each earlier top to this one, the nearest first."""
    maps: dict[Top, Map] = {top: (None, 1, 0)}
    queue = [top]
    for later in queue:
        try:
            step = compose(maps[later], coord_map(later.fn))
        except UndefinedMapException:
            continue
        # A Crop's second bottom gives only a shape.
        for bottom in later.fn.inputs[: 1 if later.fn.type_name == "Crop" else None]:
            if bottom not in maps:
                maps[bottom] = step
                queue.append(bottom)
    return maps


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """By way of a top from which both derive."""
    maps_from = _maps_to(top_from)
    for common, map_to in _maps_to(top_to).items():
        if common in maps_from:
            return compose(map_to, inverse(maps_from[common]))
    raise RuntimeError("the two tops do not derive from one by layers that keep positions")


def crop(top_from: Top, top_to: Top) -> Any:
    """A Crop layer that lines `top_from` up with `top_to`."""
    axis, a, b = coord_map_from_to(top_from, top_to)
    offset = -np.array(b, ndmin=1)
    if not np.allclose(a, 1):
        raise CropError(f"the tops differ in scale by {a}; resample one first")
    if (offset < 0).any() or not np.allclose(offset, offset.round()):
        raise CropError(f"the offset {offset} is not a whole number from 0 up; change a pad")
    fields = {
        "axis": 2 if axis is None else axis + 1,
        "offset": offset.round().astype(int).tolist(),
    }
    return layers.Crop(top_from, top_to, crop_param=fields)
