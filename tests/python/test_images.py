"""Decoding and augmentation, against Pillow and NumPy."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD
from PIL import Image, ImageEnhance, ImageOps

import caffe


def picture(width=150, height=101):
    """Smooth colours with some grain."""
    random = np.random.default_rng(width)
    coarse = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC))
    return Image.fromarray((smooth + random.normal(0, 6, smooth.shape)).clip(0, 255).astype("u1"))


def planes(image):
    return np.asarray(image.convert("RGB"), np.float32).transpose(2, 0, 1)[::-1]


def read(file, transform="", phase=caffe.TEST, batch=1, labels="0", more=""):
    Path("list").write_text(f"{file} {labels}\n")
    Path("net").write_text(
        "layer { type: 'ImageData' top: ['x', 'y'] "
        f"image_data_param {{ source: 'list' batch_size: {batch} }} "
        f"transform_param {{ {transform} }} }} {more}"
    )
    caffe.set_random_seed(1)
    return caffe.Net("net", phase).forward()


def corner_of(crop, whole):
    """Where the crop is in the whole, exactly."""
    side = crop.shape[1]
    windows = np.lib.stride_tricks.sliding_window_view(whole, (3, side, side))[0]
    places = np.argwhere((windows[..., side // 2, :] == crop[:, side // 2]).all((2, 3)))
    return next(tuple(place) for place in places if (windows[tuple(place)] == crop).all())


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_a_jpeg_decoded_in_part_has_the_pixels_of_the_whole(subsampling, progressive):
    picture().save("a.jpg", subsampling=subsampling, progressive=progressive)
    whole = planes(Image.open("a.jpg"))
    np.testing.assert_array_equal(read("a.jpg")["x"][0], whole)
    crops = read("a.jpg", "crop_size: 21", caffe.TRAIN, 100)["x"]
    assert len({corner_of(crop, whole) for crop in crops}) > 90


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_turned_as_its_exif_says(orientation):
    exif = Image.Exif()
    exif[0x112], exif.endian = orientation, "<>"[orientation % 2]
    picture(40, 30).save("a.jpg", exif=exif)
    upright = planes(ImageOps.exif_transpose(Image.open("a.jpg")))
    np.testing.assert_array_equal(read("a.jpg")["x"][0], upright)
    top, left = (np.array(upright.shape[1:]) - 10) // 2
    crop = upright[:, top : top + 10, left : left + 10]
    np.testing.assert_array_equal(read("a.jpg", "crop_size: 10")["x"][0], crop)


@pytest.mark.parametrize(
    ("size", "resize", "resized", "corner", "tolerance"),
    [
        ((150, 101), 64, (95, 64), (23, 8), 1),
        ((101, 150), 51, (51, 75), (1, 13), 1),
        ((30, 20), 60, (90, 60), (21, 6), 1),
        ((1600, 1200), 48, (64, 48), (8, 0), 3),  # Decoded at an eighth of its size.
    ],
)
@pytest.mark.parametrize("kind", ["BILINEAR", "BICUBIC"])
def test_resize_is_that_of_pillow(size, resize, resized, corner, tolerance, kind):
    picture(*size).save("a.jpg", quality=95, subsampling=0)
    left, top = corner
    wanted = Image.open("a.jpg").resize(resized, Image.Resampling[kind])
    wanted = planes(wanted.crop((left, top, left + 48, top + 48)))
    errors = read("a.jpg", f"resize: {resize} crop_size: 48 interpolation: {kind}")["x"][0] - wanted
    assert abs(errors).max() <= tolerance
    assert abs(errors.mean()) < tolerance / 6


@pytest.mark.parametrize("orientation", [1, 3])
def test_an_encoded_database_keeps_a_jpeg_as_it_is_unless_it_must_be_turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    picture().save("a.jpg", exif=exif, quality=95)
    upright = read("a.jpg")["x"]
    subprocess.run([BUILD / "tools/convert_imageset", "--encoded", "", "list", "db"], check=True)
    Path("net").write_text(
        "layer { type: 'Data' top: 'x' data_param { source: 'db' batch_size: 1 } }"
    )
    error = abs(caffe.Net("net", caffe.TEST).forward()["x"] - upright).mean()
    assert error == 0 if orientation == 1 else 0 < error < 3


def test_bicubic_resizing_stops_at_black_and_white():
    Image.fromarray(np.uint8([[0] * 8 + [255] * 8] * 16)).save("a.jpg", quality=100)
    wanted = planes(Image.open("a.jpg").resize((40, 40), Image.BICUBIC))
    got = read("a.jpg", "resize: 40 interpolation: BICUBIC")["x"][0]
    np.testing.assert_allclose(got, wanted, atol=1)


def test_pad_adds_black_before_the_crop():
    picture(8, 8).save("a.jpg")
    image = planes(Image.open("a.jpg"))
    crops = read("a.jpg", "pad: 2 crop_size: 8", caffe.TRAIN, 300)["x"]
    padded = np.pad(image, ((0, 0), (2, 2), (2, 2)))
    assert {corner_of(crop, padded) for crop in crops} == set(np.ndindex(5, 5))
    np.testing.assert_array_equal(read("a.jpg", "pad: 2 crop_size: 8")["x"][0], image)
    Path("mean").write_bytes(caffe.io.array_to_blobproto(image[None]).SerializeToString())
    assert not read("a.jpg", "pad: 2 crop_size: 8 mean_file: 'mean'", caffe.TRAIN, 20)["x"].any()


def test_random_resized_crops_keep_to_their_limits():
    rows, columns = np.indices((256, 256), np.uint8)
    Image.fromarray(np.dstack([rows, rows, columns])).save("a.jpg", quality=100, subsampling=0)
    limits = "min_area: 0.1 max_area: 0.4 min_aspect: 0.5 max_aspect: 2"
    transform = f"crop_size: 32 random_resized_crop {{ {limits} }}"
    x = read("a.jpg", transform, caffe.TRAIN, 400)["x"]
    widths = (x[:, 0, :, 30] - x[:, 0, :, 1]).mean(1) * 32 / 29
    heights = (x[:, 1, 30] - x[:, 1, 1]).mean(1) * 32 / 29
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    areas = np.quantile(widths * heights / 256**2, quartiles)
    np.testing.assert_allclose(areas, np.linspace(0.1, 0.4, 5), atol=0.025)
    aspects = np.quantile(np.log2(widths / heights), quartiles)
    np.testing.assert_allclose(aspects, np.linspace(-1, 1, 5), atol=0.15)
    assert x[:, :2, 0, 0].min() < 5 and x[:, :2, -1, -1].max() > 250
    whole = read("a.jpg", "resize: 32")["x"]
    np.testing.assert_array_equal(read("a.jpg", transform)["x"], whole)


@pytest.mark.parametrize(
    ("field", "enhancer"),
    [
        ("brightness", ImageEnhance.Brightness),
        ("contrast", ImageEnhance.Contrast),
        ("saturation", ImageEnhance.Color),
    ],
)
def test_color_jitter_is_that_of_pillow(field, enhancer):
    picture(16, 16).save("a.jpg")
    image = Image.open("a.jpg")
    transform = f"color_jitter {{ {field}: 0.4 }}"
    choices = np.array([planes(enhancer(image).enhance(f)) for f in np.linspace(0.6, 1.4, 161)])
    x = read("a.jpg", transform, caffe.TRAIN, 60)["x"]
    errors = np.array([abs(choices - one).max((1, 2, 3)) for one in x])
    assert errors.min(1).max() <= 2
    assert errors.argmin(1).min() < 20 and errors.argmin(1).max() > 140
    np.testing.assert_array_equal(read("a.jpg", transform)["x"][0], planes(image))


def test_each_channel_has_its_deviation():
    Image.new("RGB", (1, 1), (30, 30, 30)).save("a.jpg")
    x = read("a.jpg", "mean_value: 2 scale: 3 std_value: [1, 2, 4]")["x"]
    assert x.ravel().tolist() == [84, 42, 21]


def test_a_batch_does_not_depend_on_the_number_of_threads():
    picture().save("a.jpg")
    transform = "crop_size: 24 random_resized_crop {} color_jitter { contrast: 0.3 } mirror: true"
    batches = []
    for threads in (5, 1, 2):
        caffe.set_threads(threads)
        batches.append(read("a.jpg", transform, caffe.TRAIN, 37)["x"])
    assert (batches[0] == batches[1]).all() and (batches[0] == batches[2]).all()


def test_labels_may_be_several_or_fractions():
    picture(4, 4).save("a.jpg")
    assert read("a.jpg", batch=2, labels="1 0.5")["y"].tolist() == [[1, 0.5]] * 2
    assert read("a.jpg", batch=2, labels="-2.25")["y"].tolist() == [-2.25] * 2
    classifier = """layer { type: 'InnerProduct' bottom: 'x' top: 's'
                            inner_product_param { num_output: 2 } }
                    layer { type: 'SoftmaxWithLoss' bottom: ['s', 'y'] top: 'loss' }"""
    with pytest.raises(caffe.Error, match=r"label 0\.5 .* not a whole number"):
        read("a.jpg", labels="0.5", more=classifier)


@pytest.mark.parametrize(
    ("transform", "advice"),
    [
        ("random_resized_crop {}", "needs a crop_size"),
        ("crop_size: 4 random_resized_crop { min_area: 8 }", "max_area <= 1, but they are 8 and 1"),
        ("crop_size: 4 random_resized_crop { min_aspect: 0 }", "0 < min_aspect"),
        ("color_jitter { contrast: 40 }", "from 0 to 1"),
        ("std_value: 0", "above 0"),
        ("std_value: [1, 2]", "given 2 times for images of 3 channels"),
        ("resize: 4000000000", "at most"),
        ("resize: 4 crop_size: 5", "crop_size: 5 is more than its 4 x 4"),
    ],
)
def test_bad_settings_are_refused(transform, advice):
    picture(8, 8).save("a.jpg")
    with pytest.raises(caffe.Error, match=advice):
        read("a.jpg", transform, caffe.TRAIN)


def test_a_damaged_jpeg_is_decoded_or_named():
    picture(48, 40).save("a.jpg")
    sound, random, refused = np.fromfile("a.jpg", np.uint8), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = sound.copy()
        damaged[random.integers(3, 700, 3)] = random.integers(0, 256, 3)
        damaged.tofile("b.jpg")
        try:
            read("b.jpg", "crop_size: 8 random_resized_crop {}", caffe.TRAIN)
        except caffe.Error as error:
            assert "list:1: b.jpg: " in str(error)
            refused += 1
    assert 0 < refused < 60
