"""Pickles what the pure Python parts of any `caffe` give, Caffe 1.0's (Python 3.6) included."""

import pickle
import sys

import numpy as np
from PIL import Image

import caffe
from caffe import io
from caffe import layers as L
from caffe import params as P
from caffe.coord_map import coord_map_from_to, crop

numbers = np.random.RandomState(0)
image = numbers.rand(20, 31, 3).astype(np.float32)
pixels = (image * 255).astype(np.uint8)
seen = {}

for name, array in ("colour", pixels), ("grey", pixels[..., 0]):
    Image.fromarray(array).save(name + ".png")
    seen["load " + name] = io.load_image(name + ".png")
seen["load as grey"] = io.load_image("colour.png", color=False)
for size in (7, 9), (33, 40), (20, 12):
    for channels in 1, 2, 3:
        seen[f"resize {size} {channels}"] = io.resize_image(image[..., :channels], size)
        for order in range(2, 6):
            resized = io.resize_image(image[..., :channels], size, order)
            seen[f"resize {size} {channels} order {order}"] = resized
for channels in 2, 3:
    seen[f"resize bytes {channels}"] = io.resize_image(pixels[..., :channels], (8, 14))
seen["nearest"] = io.resize_image(image, (60, 62), 0)
seen["oversample"] = io.oversample([image, image[::-1]], (9, 12))

transformer = io.Transformer({"x": (1, 3, 8, 10)})
transformer.set_transpose("x", (2, 0, 1))
transformer.set_channel_swap("x", (1, 2, 0))
transformer.set_raw_scale("x", 255)
transformer.set_mean("x", np.array([10.0, 20, 30]))
transformer.set_input_scale("x", 0.5)
seen["preprocess"] = transformer.preprocess("x", image)
seen["deprocess"] = transformer.deprocess("x", seen["preprocess"])

transformer = io.Transformer({"x": (1, 1, 20, 31)})
transformer.set_mean("x", image[..., 1])
seen["grey mean"] = transformer.preprocess("x", image[..., 0].copy())

blob = io.array_to_blobproto(image, -image)
seen["blob"] = blob.SerializeToString()
seen["diff"] = io.blobproto_to_array(blob, return_diff=True)
seen["vector"] = io.arraylist_to_blobprotovector_str([image, image[0]])
seen["list"] = io.blobprotovector_str_to_arraylist(seen["vector"])[1]
for array in image, pixels:
    datum = io.array_to_datum(array, 3)
    seen[f"datum {array.dtype}"] = datum.SerializeToString()
    seen[f"array {array.dtype}"] = io.datum_to_array(datum)

n = caffe.NetSpec()
n.data, n["label"] = L.Data(
    ntop=2, batch_size=2, transform_param={"mean_value": [1, 2]}, include={"phase": caffe.TRAIN}
)
n.conv = L.Convolution(n.data, kernel_size=5, pad=10, num_output=2, param=[{"lr_mult": 2}, {}])
n.relu = L.ReLU(n.conv, in_place=True)
pooled = L.Pooling(
    L.TanH(L.Power(n.relu), in_place=True), pool=P.Pooling.AVE, kernel_size=2, stride=2
)
n.up = L.Deconvolution(pooled, convolution_param={"kernel_size": 4, "stride": 2, "num_output": 2})
n.cropped = crop(n.up, n.data)
n.silence = L.Silence(n.label, ntop=0)
n.loss = L.SoftmaxWithLoss(n.cropped, n.label, name="named", loss_weight=2)
seen["net"] = n.to_proto().SerializeToString()
seen["nameless net"] = caffe.to_proto(n.loss).SerializeToString()
seen["map"] = np.hstack(coord_map_from_to(n.data, pooled))

n = caffe.NetSpec()
n.data = L.Input(shape={"dim": [4, 3, 8, 8]})
n.fc = L.InnerProduct(n.data, num_output=5)
with open("net", "w") as file:
    file.write(str(n.to_proto()))
net = caffe.Net("net", caffe.TEST)
net.params["fc"][0].data[...] = numbers.randn(5, 192)
net.save("weights")
options = {"mean": np.array([1.0, 2, 3]), "raw_scale": 4, "channel_swap": (2, 1, 0)}
classifier = caffe.Classifier("net", "weights", image_dims=(10, 12), **options)
seen["predict centre"] = classifier.predict([image, image[:9]], oversample=False)
if hasattr(caffe, "set_engine"):
    seen["predict"] = classifier.predict([image])[0]
else:  # Caffe 1.0's own mean fails under Python 3.
    crops = io.oversample([io.resize_image(image, (10, 12))], (8, 8))
    batch = np.array([classifier.transformer.preprocess("data", crop) for crop in crops])
    seen["predict"] = classifier.forward_all(data=batch)["fc"].mean(axis=0)
windows = [("colour.png", np.array([[0, 0, 9, 12], [5, 7, 15, 20]]))]
found = caffe.Detector("net", "weights", **options).detect_windows(windows)
seen["detect"] = np.array([detection["prediction"] for detection in found])

with open(sys.argv[1], "wb") as file:
    pickle.dump(seen, file)
