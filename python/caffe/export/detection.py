"""The layers of SSD, Faster R-CNN and R-FCN."""

import numpy as np

from .graph import BOOL, DOUBLE, Graph, Layer, exports


@exports("PriorBox")
def prior_box(g: Graph, layer: Layer) -> str:
    return g.Identity(layer.constant_top())


def _best(g: Graph, scores: str, count: int, axis: int) -> list[str]:
    """The values and indices of the best along an axis: `count` of them, or all that there are."""
    return g.add("TopK", scores, g.Min(g.size(scores, axis), [count]), axis=axis, results=2)


def _only_best(g: Graph, scores: str, count: int, axis: int) -> str:
    """The scores, with minus infinity for all but the best."""
    values, places = _best(g, scores, count, axis)
    return g.ScatterElements(g.Expand(-np.inf, g.Shape(scores)), places, values, axis=axis)


def _decode(g: Graph, layer: Layer, priors: int) -> list[str]:
    """The low and the high corner of each box, each [images, priors, 2]."""
    p = layer.param.detection_output_param
    boxes, variances = g.parts(g.Reshape(g.cut(layer.bottoms[2], 0, 0, 1), [2, priors, 4]), 0, 2)
    offsets = g.Reshape(layer.x, [0, priors, 4])
    first, second = g.parts(
        offsets if p.variance_encoded_in_target else g.Mul(offsets, variances), 2, 2
    )
    low, high = g.parts(boxes, 2, 2)
    code = p.DESCRIPTOR.fields_by_name["code_type"].enum_type.values_by_number[p.code_type].name
    size = 1.0 if code == "CORNER" else g.Sub(high, low)
    if code != "CENTER_SIZE":
        return [g.Add(low, g.Mul(first, size)), g.Add(high, g.Mul(second, size))]
    centre = g.Add(g.affine(g.Add(low, high), 0.5), g.Mul(first, size))
    half = g.Mul(g.Exp(second), g.Mul(size, 0.5))
    return [g.Sub(centre, half), g.Add(centre, half)]


@exports("DetectionOutput")
def detection_output(g: Graph, layer: Layer) -> str:
    p, nms = layer.param.detection_output_param, layer.param.detection_output_param.nms_param
    layer.require(p.share_location and nms.eta >= 1, "it has share_location: false, or an eta")
    priors = int(np.prod(layer.shapes[2][2:])) // 4
    low, high = _decode(g, layer, priors)
    if p.clip:
        low, high = g.Clip(low, 0.0, 1.0), g.Clip(high, 0.0, 1.0)
    scores = g.Transpose(g.Reshape(layer.bottoms[1], [0, priors, p.num_classes]), perm=[0, 2, 1])
    is_background = np.arange(p.num_classes)[:, None] == p.background_label_id
    scores = g.Add(scores, np.where(is_background, -np.inf, 0))
    if nms.HasField("top_k") and 0 <= nms.top_k < priors:
        scores = _only_best(g, scores, nms.top_k, 2)
    least = p.confidence_threshold if p.HasField("confidence_threshold") else -3e38
    most = p.keep_top_k if p.keep_top_k >= 0 else priors
    upright = g.Concat(low, g.Max(low, high), axis=2)  # ONNX would turn an inverted box round.
    chosen = g.NonMaxSuppression(upright, scores, [most], [nms.nms_threshold], [least])
    image, label, prior = g.parts(chosen, 1, 3)
    score = g.Unsqueeze(g.GatherND(scores, chosen), [1])
    box = g.GatherND(g.Concat(low, high, axis=2), g.Concat(image, prior, axis=1))
    rows = g.Concat(g.floats(image), g.floats(label), score, box, axis=1)

    # A row for each image, which stands in if there is no detection at all.
    images = g.Unsqueeze(g.floats(g.Range(0, g.Gather(g.Shape(layer.x), 0), 1)), [1])
    rows = g.Concat(rows, g.Pad(images, [0, 0, 0, 6], -1.0), axis=0)
    image, label, score = (g.Gather(rows, column, axis=1) for column in range(3))
    kept = is_real = g.GreaterOrEqual(label, 0.0)
    if p.keep_top_k >= 0:
        by_image = g.Where(g.And(g.Equal(images, image), is_real), score, -np.inf)
        best = g.ReduceMax(_only_best(g, by_image, p.keep_top_k, 1), axes=[0], keepdims=0)
        kept = g.Greater(best, -np.inf)
    kept = g.Or(kept, g.Not(g.Cast(g.Size(chosen), to=BOOL)))
    return g.Unsqueeze(g.Compress(rows, kept, axis=0), [0, 1])


@exports("Proposal")
def proposal(g: Graph, layer: Layer) -> list[str]:
    p, (_, channels, height, width) = layer.param.proposal_param, layer.shape
    sizes = []
    for ratio in p.ratio or (0.5, 1, 2):
        side = np.floor(p.base_size / np.sqrt(ratio) + 0.5)
        sizes += [(side * s, np.floor(side * ratio + 0.5) * s) for s in p.scale or (8, 16, 32)]
    cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1).reshape(-1, 1, 2)
    size = np.array(sizes)
    last_first = {"perm": [0, 2, 3, 1]}
    scores = g.Transpose(g.cut(layer.x, 1, channels // 2, channels), **last_first)
    offsets = g.Reshape(g.Transpose(layer.bottoms[1], **last_first), [-1, len(size), 4])
    shift, growth = g.parts(offsets, 2, 2)
    centre = g.Add(g.Mul(shift, size), cells * p.feat_stride + p.base_size / 2)
    half = g.Mul(g.Exp(growth), size / 2)
    image = g.Reshape(layer.bottoms[2], [-1])
    limit = g.Sub(g.Gather(image, [1, 0]), 1.0)
    low, high = (g.Max(g.Min(move(centre, half), limit), 0.0) for move in (g.Sub, g.Add))
    sides = g.ReduceMin(g.Add(g.Sub(high, low), 1.0), axes=[2], keepdims=0)
    is_large = g.GreaterOrEqual(sides, g.Mul(g.Gather(image, 2), float(p.min_size)))
    scores = g.Where(g.Reshape(is_large, [1, 1, -1]), g.Reshape(scores, [1, 1, -1]), -np.inf)
    count = len(cells) * len(size)
    scores = _only_best(g, scores, p.pre_nms_topn or count, 2)
    boxes = g.Reshape(g.Concat(low, high, axis=2), [1, -1, 4])
    whole = g.Add(boxes, [0.0, 0, 1, 1])  # Both ends are pixels of the box.
    chosen = g.NonMaxSuppression(whole, scores, [p.post_nms_topn or count], [p.nms_thresh], [-3e38])
    regions = g.Pad(g.GatherND(boxes, g.cut(chosen, 1, 1, 3)), [0, 1, 0, 0])
    return [regions, g.Unsqueeze(g.GatherND(scores, chosen), [1])]


@exports("ROIPooling")
def roi_pooling(g: Graph, layer: Layer) -> str:
    scale, bins = layer.param.roi_pooling_param.spatial_scale, layer.top_shapes[0][2:]
    regions = g.Flatten(layer.bottoms[1])
    return g.MaxRoiPool(layer.x, regions, pooled_shape=bins, spatial_scale=scale)


@exports("PSROIPooling")
def psroi_pooling(g: Graph, layer: Layer) -> str:
    """Each mean comes from the four corners of its bin in a table of running sums."""
    p, (_, _, height, width) = layer.param.psroi_pooling_param, layer.shape
    bins = p.group_size
    image, *corners = g.parts(g.Reshape(layer.bottoms[1], [0, 5, 1]), 1, 5)
    x1, y1, x2, y2 = (g.Mul(g.Sign(x), g.Floor(g.Add(g.Abs(x), 0.5))) for x in corners)

    def edges(first: str, last: str, size: int, steps: np.ndarray) -> list[str]:
        start, end = g.Mul(first, p.spatial_scale), g.Mul(g.Add(last, 1.0), p.spatial_scale)
        step = g.Div(g.Max(g.Sub(end, start), 0.1), float(bins))
        low, high = (g.Add(start, g.Mul(steps + extra, step)) for extra in (0.0, 1.0))
        return [g.Clip(x, 0.0, float(size)) for x in (g.Floor(low), g.Ceil(high))]

    top, bottom = edges(y1, y2, height, np.arange(bins)[:, None])
    left, right = edges(x1, x2, width, np.arange(bins))
    planes = g.Reshape(layer.x, [0, p.output_dim, bins * bins, height, width])
    sums = g.Cast(g.Transpose(planes, perm=[0, 2, 3, 4, 1]), to=DOUBLE)
    sums = g.CumSum(g.CumSum(g.Pad(sums, [0, 0, 1, 1, 0] + [0] * 5), 2), 3)
    table = g.Reshape(sums, [-1, p.output_dim])
    plane = g.Add(g.Mul(g.ints(image), bins * bins), np.arange(bins * bins).reshape(bins, bins))

    def corner(row: str, column: str) -> str:
        line = g.Add(g.Mul(plane, height + 1), g.ints(row))
        return g.Gather(table, g.Add(g.Mul(line, width + 1), g.ints(column)))

    strips = [g.Sub(corner(bottom, column), corner(top, column)) for column in (right, left)]
    area = g.Max(g.Mul(g.Sub(bottom, top), g.Sub(right, left)), 1.0)
    return g.Transpose(g.Div(g.floats(g.Sub(*strips)), g.Unsqueeze(area, [3])), perm=[0, 3, 1, 2])
