"""Resize, as an Interp or Upsample layer where one says it, and else as a matrix for each axis."""

from typing import Any

import numpy as np
from onnx import helper

from .arithmetic import mixed
from .builder import Builder, Op, Value, imports, require
from .source import Constant, Shape, evaluate
from .windows import Window, convolution_param

_PLACES = {
    "align_corners": "ALIGN_CORNERS",
    "half_pixel": "HALF_PIXEL",
    "pytorch_half_pixel": "HALF_PIXEL",
    "asymmetric": "ASYMMETRIC",
}
_PLACE, _ROUNDING = "coordinate_transformation_mode", "nearest_mode"


def _settings(op: Op) -> dict[str, Any]:
    """As opset 19 has them."""
    usual = {"mode": "nearest", _PLACE: "half_pixel", _ROUNDING: "round_prefer_floor"}
    if op.source.opset < 11:
        usual |= {_PLACE: "asymmetric", _ROUNDING: "floor"}
    settings = usual | {name: value for name, value in op.node.settings.items() if name != "axes"}
    if (settings[_PLACE], settings[_ROUNDING]) == ("tf_half_pixel_for_nn", "floor"):
        settings |= {_PLACE: "half_pixel", _ROUNDING: "round_prefer_ceil"}
    require(not settings[_PLACE].startswith("tf_"), f"no layer has the mode {settings[_PLACE]}")
    return settings


def _matrix(settings: dict[str, Any], size: int, new_size: int, scale: Any) -> Constant:
    """[new_size, size]. By onnx's own reference, a Resize of the unit matrix."""
    require(max(size, new_size) <= 4096, "this kind of it is limited to sides of 4096")
    target = np.array([scale, 1], np.float32) if scale else np.array([new_size, size])
    node = helper.make_node("Resize", ["x", *[""] * (1 if scale else 2), "to"], ["y"], **settings)
    matrix = evaluate(node, 19, {"x": np.eye(size), "to": target})[0]
    require(len(matrix) == new_size, "no layer rounds a side up to keep the aspect ratio")
    return matrix


def _repeats(b: Builder, x: Value, factors: Constant) -> Value:
    """Each cell becomes a block."""
    shape = (*x.shape[:2], *(x.shape[2:] * factors))
    if not b.is_strict and len(factors) == 2 and factors[0] == factors[1]:
        return b.layer("Upsample", x, shape=shape, upsample_param={"scale": int(factors[0])})
    window = Window(factors, factors, np.ones_like(factors), 0 * factors, 0 * factors)
    settings = convolution_param(window, x.shape[1], x.shape[1], False)
    ones = np.ones((x.shape[1], *factors))
    return b.fixed("Deconvolution", x, shape=shape, blobs=[ones], convolution_param=settings)


def _model_for_size(op: Op) -> Value | None:
    """The blob whose size the result is to have, if the model works that out from other blobs."""
    measured = [op.values[name] for name in op.source.measured.get(op.node.inputs[-1], [])]
    if all(z.blob == op.x.blob for z in measured):
        return None
    blobs = (z for z in [*measured, *reversed(op.values.values())] if isinstance(z, Value))
    return next((z for z in blobs if z.blob_shape[2:] == op.shape[2:]), None)


def _interp_param(settings: dict[str, Any], shape: Shape, ratios: Constant) -> dict[str, Any]:
    """Nothing if Interp cannot sample in that way."""
    place = settings[_PLACE]
    if settings["mode"] == "nearest":
        way = place.removeprefix("pytorch_"), settings[_ROUNDING]
        can = way in (("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil"))
    else:
        can = settings["mode"] == "linear" and not (settings.get("antialias") and ratios.min() < 1)
    is_point = place == "pytorch_half_pixel" and np.any((np.array(shape) == 1) & (ratios < 1))
    if not can or is_point or place not in _PLACES:
        return {}
    return {"coordinates": _PLACES[place], "nearest": settings["mode"] == "nearest"}


@imports("Resize", "Upsample")
def resize(b: Builder, op: Op) -> Value:
    x, settings = b.plain(op.x), _settings(op)
    given = op.constant(1 if op.source.opset < 11 else 2, "scales", ())
    op.constant(3, "sizes")
    ratios, scales = np.divide(op.shape, x.shape), np.ones(x.ndim)
    axes = op.get("axes", list(range(x.ndim)))
    if (policy := settings.pop("keep_aspect_ratio_policy", "stretch")) != "stretch":
        choose = min if policy == "not_larger" else max
        given = [choose(op.constant(3, "sizes") / np.take(x.shape, axes))]
    scales[axes] = given if len(given) else ratios[axes]
    if x.ndim > 2 and np.all(scales[:2] == 1) and np.allclose(scales, ratios, 1e-6, 0):
        param, other = _interp_param(settings, op.shape, ratios), _model_for_size(op)
        is_whole = np.all(ratios % 1 == 0)
        is_central = "half_pixel" in settings[_PLACE] and settings[_ROUNDING].startswith("round")
        is_block = is_whole and settings["mode"] == "nearest" and (param or is_central)
        if param and other and not b.is_strict:
            return b.layer("Interp", x, other, shape=op.shape, interp_param=param)
        if is_block:
            return _repeats(b, x, ratios[2:].astype(int))
        if param and not b.is_strict:
            is_sized = x.ndim == 4 and not len(given) and not (is_whole and b.has_free_size)
            sides = dict(zip(("height", "width"), op.shape[2:]))
            param |= sides if is_sized else {"scale": ratios[2:].tolist()}
            return b.layer("Interp", x, shape=op.shape, interp_param=param)
    for axis in np.flatnonzero(scales != 1).tolist():
        scale = scales[axis] if len(given) else None
        x = mixed(b, x, axis, _matrix(settings, x.shape[axis], op.shape[axis], scale))
    return x
