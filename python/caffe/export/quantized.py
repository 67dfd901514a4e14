"""Quantised nets in ONNX's QDQ form: QuantizeLinear and DequantizeLinear around float ops."""

import numpy as np

from ..quantization import as_bytes
from .graph import Graph, Layer, exports


@exports("Quantize")
def quantize(g: Graph, layer: Layer) -> str:
    p = layer.param.quantize_param
    levels = g.value(p.scale), g.value(p.zero_point, np.uint8)
    return g.DequantizeLinear(g.QuantizeLinear(layer.x, *levels), *levels)


def narrow_weights(g: Graph) -> None:
    """Stores as bytes the weights of each product whose input is rounded, depthwise ones aside."""
    nodes, g.nodes = g.nodes, []
    for node in nodes:
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        maker = g.makers.get(node.input[0]) if node.input else None
        if maker and maker.op_type in ("Flatten", "Reshape"):
            maker = g.makers.get(maker.input[0])
        is_rounded = maker and maker.op_type == "DequantizeLinear"
        if is_rounded and (node.op_type == "Conv" or settings.get("transB")):
            levels, units = as_bytes(g.constants[node.input[1]])
            if not 1 < settings.get("group", 1) == len(levels):
                g.stem, zeros = f"{node.name}.weights", np.zeros(len(units))
                stored = g.value(levels, np.int8), units, g.value(zeros, np.int8)
                node.input[1] = g.DequantizeLinear(*stored, axis=0)
        g.nodes.append(node)
