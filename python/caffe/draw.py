"""Pictures of nets, drawn by Graphviz's `dot`."""

import json
import pathlib
import shutil
import subprocess
from typing import Any

from ._files import write_whole
from .net import Path


def _in_phase(layer: Any, phase: int | None) -> bool:
    def holds(rule: Any) -> bool:
        return not rule.HasField("phase") or rule.phase == phase

    if phase is None:
        return True
    if layer.include:
        return any(map(holds, layer.include))
    return not any(rule.HasField("phase") and holds(rule) for rule in layer.exclude)


def _label(layer: Any, display_lrm: bool) -> str:
    lines = [layer.name, f"({layer.type})"]
    for _, block in layer.ListFields():
        for name in ("num_output", "kernel_size", "stride", "pad"):
            if value := getattr(block, name, None):
                lines.append(f"{name}: {value}")
    if display_lrm and layer.param:
        lines.append("lr_mult: " + ", ".join(f"{spec.lr_mult:g}" for spec in layer.param))
    return "\n".join(lines)


def to_dot(
    net: Any, rankdir: str = "LR", phase: int | None = None, display_lrm: bool = False
) -> str:
    """A NetParameter in Graphviz's language: layers are boxes, and blobs octagons."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    if net.layers:
        raise ValueError("the net is in an old format; run upgrade_net_proto_text on it first")
    lines = [
        f"digraph {quoted(net.name)} {{",
        f"rankdir={quoted(rankdir)};",
        "node [style=filled];",
    ]
    blobs: dict[str, str] = {}

    def blob(name: str) -> str:
        if name not in blobs:
            blobs[name] = f"blob{len(blobs)}"
            lines.append(f"{blobs[name]} [label={quoted(name)}, shape=octagon];")
        return blobs[name]

    for index, layer in enumerate(net.layer):
        if _in_phase(layer, phase):
            box, label = f"layer{index}", quoted(_label(layer, display_lrm))
            lines.append(f"{box} [label={label}, shape=box, fillcolor=lightblue];")
            edges = [f"{blob(name)} -> {box};" for name in layer.bottom]
            edges += [f"{box} -> {blob(name)};" for name in layer.top]
            lines += edges
    return "\n".join([*lines, "}\n"])


def draw_net(
    caffe_net: Any,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """The picture in that format. "dot" and "raw" give the text, and need no Graphviz."""
    text = to_dot(caffe_net, rankdir, phase, display_lrm).encode()
    if ext in ("dot", "raw"):
        return text
    if shutil.which("dot") is None:
        raise RuntimeError(
            f"drawing a .{ext} file needs Graphviz; install it, or write a .dot file"
        )
    return subprocess.run(
        ["dot", f"-T{ext}"], input=text, stdout=subprocess.PIPE, check=True
    ).stdout


def draw_net_to_file(
    caffe_net: Any,
    filename: Path,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """The file's extension chooses the format. `display_lrm` adds each blob's lr_mult."""
    path = pathlib.Path(filename)
    write_whole(path, draw_net(caffe_net, rankdir, path.suffix[1:].lower(), phase, display_lrm))
