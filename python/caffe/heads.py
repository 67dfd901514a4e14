"""What turns a classifier's layers into those of a detector or a segmenter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .models import Name, Writer

WIDTH = 128  # The channels of the pyramid.
_SMALL = {"type": "gaussian", "std": 0.01}


def _block(net: Writer, name: str, size: int, bottom: str | None = None) -> str:
    net.conv(name, WIDTH, size, bottom=bottom, bias_term=False)
    net.norm(f"{name}.bn")
    return net.relu()


def _pyramid(net: Writer, maps: Sequence[str]) -> list[str]:
    """As in FPN (Lin et al., 2017), each map gains the coarser ones. The finest is first."""
    sums: list[str] = []
    for level, name in reversed(list(enumerate(maps))):
        lateral = _block(net, f"pyramid{level}.lateral", 1, name)
        if sums:
            net.layer("Interp", f"pyramid{level}.coarser", [sums[0], lateral])
            net.layer("Eltwise", f"pyramid{level}", [lateral, net.top])
        sums.insert(0, net.top)
    return sums


def detector(net: Writer, maps: Sequence[str], classes: int, sides: tuple[float, float]) -> None:
    """Ends in SSD's offsets, scores and priors, whose sides in pixels span `sides`."""
    edges = np.geomspace(*sides, len(maps) + 1).round().astype(int) + np.arange(len(maps) + 1)
    parts: dict[str, list[str]] = {"offsets": [], "scores": [], "priors": []}
    for level, top in enumerate(_pyramid(net, maps)):
        features = _block(net, f"head{level}", 3, top)
        for name, count in ("offsets", 4), ("scores", classes):
            net.conv(f"{name}{level}", 6 * count, 3, bottom=features, weight_filler=_SMALL)
            net.layer("Permute", f"{name}{level}.by_cell", permute_param={"order": [0, 2, 3, 1]})
            parts[name].append(net.layer("Flatten", f"{name}{level}.flat"))
        param = {
            "min_size": int(edges[level]),
            "max_size": int(edges[level + 1]),
            "aspect_ratio": [2, 3],
            "variance": [0.1, 0.1, 0.2, 0.2],
        }
        net.layer("PriorBox", f"priors{level}", [features, "data"], prior_box_param=param)
        parts["priors"].append(net.top)
    for name, bottoms in parts.items():
        net.layer("Concat", name, bottoms, concat_param={"axis": 2 if name == "priors" else 1})


def detections(net: Writer, classes: int, **rest: Any) -> None:
    shape = {"shape": {"dim": [0, -1, classes]}}
    net.layer("Reshape", "scores.by_prior", "scores", reshape_param=shape, **rest)
    net.layer("Softmax", "prob", softmax_param={"axis": 2}, **rest)
    net.layer("Flatten", "prob.flat", **rest)
    param = {
        "num_classes": classes,
        "code_type": Name("CENTER_SIZE"),
        "nms_param": {"nms_threshold": 0.45, "top_k": 400},
        "keep_top_k": 100,
        "confidence_threshold": 0.01,
    }
    bottoms = ["offsets", net.top, "priors"]
    net.layer("DetectionOutput", "detections", bottoms, detection_output_param=param, **rest)


def segmenter(net: Writer, maps: Sequence[str], classes: int) -> None:
    """Ends in scores for each pixel of the input."""
    _block(net, "head", 3, _pyramid(net, maps)[0])
    net.conv("coarse_scores", classes, 1, weight_filler=_SMALL)
    net.layer("Interp", "scores", [net.top, "data"])


def ssd_augmentation() -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """For transform_param, and the samplers. It is SSD's, but zooms by half as much."""
    colors: dict[str, float] = {"brightness_delta": 32, "hue_delta": 18}
    for name in "contrast", "saturation":
        colors |= {f"{name}_lower": 0.5, f"{name}_upper": 1.5}
    chances = {f"{name}_prob": 0.5 for name in ("brightness", "contrast", "saturation", "hue")}
    transform = {
        "distort_param": colors | chances,
        "expand_param": {"prob": 0.5, "max_expand_ratio": 2},
        "emit_constraint": {"emit_type": Name("CENTER")},
    }
    window = {"min_scale": 0.6, "min_aspect_ratio": 0.75, "max_aspect_ratio": 1.33}
    crop = {"sampler": window, "sample_constraint": {"min_object_coverage": 0.7}, "max_sample": 3}
    return transform, [{"max_sample": 1}, crop]
