"""Small nets with random weights, built like those that OpenCV's tutorials download."""

from pathlib import Path

import numpy as np

import caffe
from caffe.models import Name, Writer, fields


def start(*shape):
    """With the old form of an input, as most of those files have."""
    net = Writer()
    net.text = fields(input="data", input_dim=list(shape)) + "\n"
    return net


def block(net, name, outputs, size=3, stride=1, **rest):
    net.conv(name, outputs, size, stride, **rest)
    return net.relu()


def boxes(net, sources, classes, **settings):
    heads = {"loc": [], "conf": [], "priors": []}
    for level, source in enumerate(sources):
        for kind, width in (("loc", 4), ("conf", classes)):
            name = f"{kind}{level}"
            net.conv(name, 4 * width, 3, bottom=source)
            net.layer("Permute", f"{name}_perm", permute_param={"order": [0, 2, 3, 1]})
            heads[kind].append(net.layer("Flatten", f"{name}_flat"))
        sizes = {"min_size": 30.5 * (level + 1), "max_size": 111.0, "aspect_ratio": 2}
        sizes["variance"] = [0.1, 0.1, 0.2, 0.2]
        prior = net.layer("PriorBox", f"priors{level}", [source, "data"], prior_box_param=sizes)
        heads["priors"].append(prior)
    for kind, axis in (("loc", 1), ("priors", 2), ("conf", 1)):
        net.layer("Concat", kind, heads[kind], concat_param={"axis": axis})
    net.layer("Reshape", "rows", reshape_param={"shape": {"dim": [0, -1, classes]}})
    net.layer("Softmax", "softmax", softmax_param={"axis": 2})
    net.layer("Flatten", "scores")
    settings |= {"num_classes": classes, "code_type": Name("CENTER_SIZE"), "keep_top_k": 200}
    settings |= {"share_location": True, "background_label_id": 0}
    settings |= {"confidence_threshold": 0.01, "nms_param": {"nms_threshold": 0.45, "top_k": 400}}
    bottoms = ["loc", "scores", "priors"]
    rest = {"include": {"phase": Name("TEST")}, "detection_output_param": settings}
    net.layer("DetectionOutput", "detection_out", bottoms, **rest)
    return net


def face():
    net = start(1, 3, 300, 300)
    net.layer("Power", "small", power_param={"scale": 0.005})
    net.conv("conv1", 16, 7, 4)
    net.norm("norm1")
    net.relu()
    shortcut = net.pool("pool1", 3, 2)
    net.layer("Eltwise", "sum", [shortcut, block(net, "conv2", 16)])
    first = net.layer("Normalize", "unit", norm_param={"across_spatial": False})
    return boxes(net, [first, block(net, "conv3", 16, stride=2, bottom="sum")], 2, clip=True)


def objects():
    net = start(1, 3, 300, 300)
    block(net, "conv0", 16, stride=4)
    sources = []
    for level in (1, 2):
        block(net, f"conv{level}/dw", 16, stride=2, group=16, engine=Name("CAFFE"))
        sources.append(block(net, f"conv{level}", 16, 1))
    return boxes(net, sources, 21)


def classifier(side, classes):
    net = start(1, 3, side, side)
    block(net, "conv1", 16, 7, 4, weight_filler={"type": "gaussian", "std": 0.002})
    net.pool("pool1", 3, 2)
    net.layer("LRN", "norm1", lrn_param={"local_size": 5, "alpha": 0.1, "beta": 0.75})
    block(net, "conv2", 16, 5, 2, group=2)
    net.linear("fc7", 32)
    net.relu()
    net.in_place("Dropout", "drop7")
    net.linear("fc8", classes)
    net.layer("Softmax", "prob")
    return net


def pose():
    net = start(1, 3, 1, 1)
    for level in range(3):
        block(net, f"conv{level}", 16)
        features = net.pool(f"pool{level}", 2, 2)
    ends = []
    for stage in (1, 2):
        source = net.layer("Concat", f"concat{stage}", [*ends, features])
        ends = [net.conv(f"stage{stage}_{n}", n, 7, bottom=source) for n in (16, 28)]
    net.layer("Concat", "concat_stage7", ends, "net_output")
    return net


def colour():
    net = start(1, 1, 224, 224)
    block(net, "conv1", 16, stride=4, weight_filler={"type": "gaussian", "std": 0.01})
    block(net, "conv2", 16, stride=2, dilation=2, pad=2)
    net.layer("BatchNorm", "conv2norm")
    grown = {"num_output": 8, "kernel_size": 4, "stride": 2, "pad": 1}
    grown["weight_filler"] = {"type": "msra"}
    net.layer("Deconvolution", "conv8", convolution_param=grown)
    net.conv("conv8_313", 313, 1)
    net.layer("Scale", "conv8_313_rh")
    net.layer("Softmax", "class8_313_rh")
    net.conv("class8_ab", 2, 1)
    net.text += 'layer { name: "Silence" type: "Silence" bottom: "class8_ab" }\n'
    return net


def edges():
    net = start(1, 3, 500, 500)
    source = block(net, "conv0", 8, pad=35, weight_filler={"type": "gaussian", "std": 0.002})
    sides = []
    for stride in (2, 4):
        net.pool(f"pool{stride}", 2, 2, source)
        source = block(net, f"conv{stride}", 8)
        net.conv(f"score{stride}", 1, 1)
        grown = {"num_output": 1, "kernel_size": 2 * stride, "stride": stride}
        grown["weight_filler"] = {"type": "bilinear"}
        net.layer("Deconvolution", f"up{stride}", convolution_param=grown)
        sides.append(net.layer("Crop", "crop", [net.top, "data"], f"side{stride}"))
        net.layer("Sigmoid", f"sigmoid{stride}")
    net.layer("Concat", "concat", sides)
    net.conv("fuse", 1, 1)
    net.layer("Sigmoid", "sigmoid-fuse")
    return net


def pyramid():
    net = start(1, 3, 12, 12)
    net.conv("conv1", 10, 3, pad=0)
    net.in_place("PReLU", "PReLU1")
    features = net.pool("pool1", 2, 2)
    net.conv("conv4-1", 2, 1)
    net.conv("conv4-2", 4, 1, bottom=features)
    net.layer("Softmax", "prob1", "conv4-1")
    return net


NETS = {net.__name__: net for net in (face, objects, pose, colour, edges, pyramid)} | {
    "age": lambda: classifier(227, 8),
    "gender": lambda: classifier(227, 2),
    "classes": lambda: classifier(224, 1000),
}


def write(name, folder=Path()):
    """Writes NAME.prototxt and NAME.caffemodel."""
    (folder / f"{name}.prototxt").write_text(NETS[name]().text)
    caffe.set_random_seed(1)
    net = caffe.Net(folder / f"{name}.prototxt", caffe.TEST)
    random = np.random.default_rng(1)
    for layer in net.layers:
        if layer.type == "BatchNorm":
            for blob in layer.blobs:
                blob.data[...] = random.uniform(0.5, 1.5, blob.shape)
        elif len(layer.blobs) > 1:
            layer.blobs[1].data[...] = random.normal(0, 0.1, layer.blobs[1].shape)
    net.save(folder / f"{name}.caffemodel")
