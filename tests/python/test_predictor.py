"""caffe.Predictor, and Classifier on a file that has its own preprocessing."""

import io
import json
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from test_commands import HEAD, POOL, classify, input_layer, write_net

import caffe

SAME = 'layer { type: "Power" bottom: "data" top: "same" }'
SOFTMAX = 'layer { type: "Softmax" bottom: "data" top: "prob" }'
CONV = """layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
    convolution_param { num_output: 8 kernel_size: 3 weight_filler { type: "xavier" } } }"""


def open_predictor(text, **options):
    write_net(text)
    return caffe.Predictor("net.prototxt", "net.caffemodel", **options)


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def planes(rgb):
    return rgb[..., ::-1].transpose(2, 0, 1)


def test_every_form_of_a_picture_gives_the_same_input(engine):
    transform = "transform_param { crop_size: 6 mean_value: [1, 2, 3] scale: 0.5 mirror: true }"
    predictor = open_predictor(input_layer([10, 3, 6, 6], transform) + HEAD, arrays="data")
    rgb = noise(9, 7, 3)
    Image.fromarray(rgb).save("a.png")
    forms = [
        "a.png",
        Path("a.png"),
        Path("a.png").read_bytes(),
        Image.open("a.png"),
        rgb,
        rgb / 255,
        np.asfortranarray(rgb),
        np.dstack([rgb, noise(9, 7)]),
    ]
    predictions = [*predictor.predict_all(forms), predictor.predict(rgb[..., ::-1], order="bgr")]
    for prediction in predictions:
        assert (prediction.height, prediction.width) == (9, 7)
        wanted = (planes(rgb[1:7, 0:6]) - np.reshape([1, 2, 3], (3, 1, 1))) * 0.5
        assert_array_equal(prediction.arrays["data"], wanted)


@pytest.mark.parametrize("transform", ["", "resize: 7 crop_size: 6", "crop_size: 6 pad: 1"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("given", [1, 3, 4])
def test_arrays_are_resized_and_coloured_as_their_files_are(transform, channels, given):
    layer = input_layer([1, channels, 6, 6], f"transform_param {{ {transform} }}")
    predictor = open_predictor(layer + HEAD, arrays="data")
    pixels = noise(20, 31, given).squeeze()
    Image.fromarray(pixels).save("a.png")
    array, file = predictor.predict_all([pixels, "a.png"])
    assert_array_equal(array.arrays["data"], file.arrays["data"])


def test_without_a_crop_the_whole_picture_is_shown():
    mean = noise(3, 7, 8).astype(float)
    Path("mean").write_bytes(caffe.io.array_to_blobproto(mean[None]).SerializeToString())
    layer = input_layer([1, 3, 4, 4], "transform_param { crop_size: 4 mean_file: 'mean' }")
    predictor = open_predictor(layer + HEAD, arrays="data", crop=False)
    rgb = noise(4, 4, 3)
    assert_array_equal(predictor.predict(rgb).arrays["data"], planes(rgb) - mean[:, 1:5, 2:6])


@pytest.mark.parametrize("count", [0, 1, 3, 300])
@pytest.mark.parametrize("fixed", [False, True])
def test_any_number_of_pictures_get_their_own_results(engine, count, fixed):
    reshape = """layer { type: "Reshape" bottom: "means" top: "rows"
                         reshape_param { shape { dim: [2, 3] } } }"""
    Path("labels.txt").write_text("blue\ngreen\nred\n")
    predictor = open_predictor(input_layer([2, 3, 2, 2]) + POOL + reshape * fixed, top=2)
    assert (predictor.task, predictor.names) == ("classify", ["blue", "green", "red"])
    pixels = noise(count, 2, 2, 3)
    predictions = predictor.predict_all(pixels)
    predictor.predict_all(255 - pixels)  # Which must leave those alone.
    assert len(predictions) == count
    for prediction, wanted in zip(predictions, pixels.mean(axis=(1, 2))[:, ::-1]):
        assert_allclose(prediction.scores, wanted)
        best = np.argsort(-wanted, kind="stable")[:2]
        assert prediction.findings == [(i, predictor.names[i], wanted[i], None) for i in best]


def test_a_bad_picture_is_named_and_spoils_no_other():
    predictor = open_predictor(input_layer([1, 3, 2, 2]) + POOL)
    good = np.full((2, 2, 3), 7, np.uint8)
    for bad, words in ("gone.jpg", "gone.jpg"), (b"text", "picture 1"), (noise(2, 2, 2), "2, 2, 2"):
        with pytest.raises(caffe.Error, match=words):
            predictor.predict_all([good, bad])
    for bad in np.full((2, 2, 3), 9.0), noise(0, 2, 3), noise(1, 2, 2, 3), None, "":
        with pytest.raises(ValueError, match="pixels|picture|name"):
            predictor.predict(bad)
    with pytest.raises(ValueError, match="several"):
        predictor.predict_all(good)
    lenient = caffe.Predictor("net.prototxt", keep_going=True)
    first, second = lenient.predict_all([b"", good])
    assert first.error.startswith("picture 0")
    assert (second.error, second.scores.tolist()) == (None, [7, 7, 7])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top": 0}, "at least 1"),
        ({"arrays": ["none"]}, 'no blob "none"'),
        ({"mean": [1, 2]}, "mean_value is given 2 times"),
        ({"mean": "gone"}, "does not exist"),
        ({"precision": "fp8"}, "no precision"),
        ({"weights": ""}, "needs weights"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    write_net(input_layer([1, 3, 4, 4]) + HEAD)
    with pytest.raises(caffe.Error, match=words):
        caffe.Predictor("net.prototxt", **{"weights": "net.caffemodel", **options})


def test_a_segmenter_gives_a_mask_of_the_pictures_size(engine):
    predictor = open_predictor(input_layer([1, 3, 4, 4], "transform_param {}") + SOFTMAX)
    wanted = np.repeat([[2, 1, 1, 1], [2, 1, 1, 1], [0, 0, 1, 1], [0, 0, 1, 1]], 3, axis=1)
    rgb = (np.eye(3, dtype=np.uint8) * 200)[2 - wanted]
    prediction = predictor.predict(rgb)
    assert_array_equal(prediction.mask, wanted)
    shares = [(one.label, one.score) for one in prediction.findings]
    assert shares == [(1, 10 / 16), (0, 4 / 16), (2, 2 / 16)]

    Image.fromarray(rgb).save("a.png")
    (row,) = json.loads(classify("--format=json", "--draw=out", "a.png").stdout)
    assert [(one["class"], one["score"]) for one in row["classes"]] == shares
    assert_array_equal((np.asarray(Image.open("out/a.png")) != rgb).any(axis=2), wanted > 0)


def test_a_segmenter_that_was_trained_on_crops_keeps_their_scale():
    layer = input_layer([1, 3, 32, 32], "transform_param { crop_size: 32 }")
    predictor = open_predictor(layer + SOFTMAX)
    pictures = [noise(64, 96, 3), noise(32, 32, 3)]
    for rgb, prediction in zip(pictures, predictor.predict_all(pictures)):
        assert_array_equal(prediction.mask, planes(rgb).argmax(axis=0))


def test_like_maps_of_several_sizes_are_arrays_and_no_mask():
    heads = "".join(
        f'layer {{ name: "{name}" type: "Convolution" bottom: "data" top: "{name}" '
        f"convolution_param {{ num_output: 18 kernel_size: 1 stride: {stride} }} }}\n"
        for name, stride in (("fine", 2), ("coarse", 4))
    )
    predictor = open_predictor(input_layer([1, 3, 8, 8], "transform_param {}") + heads)
    assert predictor.task == "arrays"
    assert set(predictor.predict(noise(8, 8, 3)).arrays) == {"fine", "coarse"}


def conv_predictor():
    """With pictures, and the scores that a Net gives them."""
    transform = "transform_param { scale: 0.01 }"
    net = write_net(
        input_layer([8, 3, 16, 16], transform) + CONV + HEAD.replace('"data"', '"conv"')
    )
    pixels = noise(8, 16, 16, 3)
    wanted = net.forward(data=np.array([planes(one) for one in pixels]) * 0.01)["fc"].copy()
    return caffe.Predictor("net.prototxt", "net.caffemodel"), pixels, wanted


def check(predictor, pixels, wanted):
    got = [prediction.scores for prediction in predictor.predict_all(pixels)]
    assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_threads_get_their_own_results(engine):
    predictor, pixels, wanted = conv_predictor()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: check(predictor, pixels[i % 8 :], wanted[i % 8 :]), range(200)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_in_the_middle_of_calls_can_predict():
    arguments, done = conv_predictor(), threading.Event()

    def serve():
        while not done.is_set():
            check(*arguments)

    with ThreadPoolExecutor(2) as threads:
        servers = [threads.submit(serve) for _ in range(2)]
        children = [
            multiprocessing.get_context("fork").Process(target=check, args=arguments, daemon=True)
            for _ in range(10)
        ]
        for child in children:
            child.start()
        done.set()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * 10
    assert [server.exception() for server in servers] == [None, None]


def test_a_pillow_image_is_turned_as_its_file_is():
    predictor = open_predictor(input_layer([1, 3, 3, 2]) + SAME)
    assert predictor.task == "arrays"
    exif, file, rgb = Image.Exif(), io.BytesIO(), noise(2, 3, 3)
    exif[0x112] = 6
    Image.fromarray(rgb).save(file, "PNG", exif=exif)
    for prediction in predictor.predict_all([file.getvalue(), Image.open(file)]):
        assert_array_equal(prediction.arrays["same"], planes(np.rot90(rgb, -1)))


@pytest.mark.parametrize(
    "settings",
    [
        "transform_param { mean_value: [90, 120, 150] std_value: [50, 60, 70] }",
        "transform_param { resize: 11 crop_size: 8 scale: 0.02 } data_param { rgb: true }",
        "transform_param { resize: 9 crop_size: 8 scale: 0.02 interpolation: BICUBIC }",
        "transform_param { crop_size: 8 pad: 1 scale: 0.02 }",
        "transform_param { crop_size: 8 mean_file: 'mean' scale: 0.02 }",
    ],
)
def test_classifier_applies_the_files_preprocessing(settings):
    mean = caffe.io.array_to_blobproto(noise(1, 3, 11, 13).astype(float))
    Path("mean").write_bytes(mean.SerializeToString())
    flatten = 'layer { type: "Flatten" bottom: "data" top: "values" }'
    predictor = open_predictor(input_layer([1, 3, 8, 8], settings) + flatten)
    Image.fromarray(noise(21, 30, 3)).save("a.png")
    classifier = caffe.Classifier("net.prototxt", "net.caffemodel")
    got = classifier.predict([caffe.io.load_image("a.png")], oversample=False)
    # The predictor's pixels are whole levels, of 0.02 each.
    assert_allclose(got[0], predictor.predict("a.png").scores, atol=0.025)


def test_classifier_prefers_what_it_is_told():
    write_net(input_layer([1, 3, 2, 2], "transform_param { mean_value: 100 }") + POOL)
    classifier = caffe.Classifier("net.prototxt", "net.caffemodel", raw_scale=2)
    assert_allclose(classifier.predict([np.full((2, 2, 3), 0.5)]), [[1, 1, 1]])
