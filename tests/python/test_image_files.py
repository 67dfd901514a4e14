"""Files of each depth, orientation and state of repair, through every reader."""

import functools
import http.server
import io
import os
import struct
import subprocess
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD
from PIL import Image, ImageOps
from test_images import picture, planes, read

import caffe


def skip_without_codec(file):
    if not file.endswith((".jpg", ".png")) and not (BUILD / "lib/libdoppio_opencv.so").exists():
        pytest.skip("needs OpenCV")


def read_record(file):
    """As a Data layer reads the file's bytes from a database, to the file's own channels."""
    lmdb = pytest.importorskip("lmdb")
    datum = caffe.proto.caffe_pb2.Datum(data=Path(file).read_bytes(), encoded=True)
    with lmdb.open("db") as db, db.begin(write=True) as records:
        records.put(b"key", datum.SerializeToString())
    Path("net").write_text(
        "layer { type: 'Data' top: 'x' data_param { source: 'db' batch_size: 1 } }"
    )
    return caffe.Net("net", caffe.TEST).forward()["x"][0].copy()


def log_of(tool, *words):
    environment = os.environ | {"GLOG_minloglevel": "1"}
    command = [BUILD / "tools" / tool, *words]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stderr


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file", ["a.jpg", "cmyk.jpg", "a.png", "a.webp", "a.tif"])
def test_every_reader_turns_every_format_as_its_exif_says(file, orientation):
    skip_without_codec(file)
    exif, image = Image.Exif(), picture(40, 30).convert("CMYK" if "cmyk" in file else "RGB")
    exif[0x112] = orientation
    image.save(file, exif=exif, lossless=True)
    image.save("plain" + file, lossless=True)
    stored = Image.open("plain" + file)
    stored.load()
    stored.getexif()[0x112] = orientation
    upright = planes(ImageOps.exif_transpose(stored))
    assert upright.shape == ((3, 40, 30) if orientation > 4 else (3, 30, 40))
    loaded = 255 * caffe.io.load_image(file).transpose(2, 0, 1)[::-1]
    for got in read(file)["x"][0], read_record(file), loaded:
        np.testing.assert_allclose(got, upright, atol=2 if "cmyk" in file else 1e-4)


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("file", "values", "wanted"),
    [
        ("mask.png", np.uint16(RAMP % 21), RAMP % 21),
        ("mask.tif", np.uint16(RAMP), RAMP),
        ("black.png", np.uint16(RAMP * 0), RAMP * 0),
        ("full.png", np.uint16(RAMP * 257), RAMP),
        ("full.tif", np.uint16(RAMP * 257), RAMP),
        ("mask.tif", np.float32(RAMP % 3), RAMP % 3),
        ("mask.tif", np.int32(RAMP % 3), RAMP % 3),
        ("full.tif", np.float32(RAMP * 0.999), RAMP),
        ("twelve_bits.png", np.uint16(RAMP * 16), "16-bit values run from 0 to 4080"),
        ("depth.tif", np.float32(RAMP / 255), "32-bit values run from 0 to 1,"),
        ("signed.tif", np.float32(RAMP - 100), "from -100 to 155"),
    ],
)
def test_deep_images_keep_their_values_or_are_scaled_or_refused(file, values, wanted):
    skip_without_codec(file)
    Image.fromarray(values).save(file)
    if isinstance(wanted, str):
        with pytest.raises(caffe.Error, match=f"{file}: its .*{wanted}"):
            read(file)
    else:
        np.testing.assert_array_equal(read(file)["x"][0], [wanted] * 3)
        np.testing.assert_array_equal(read_record(file), [wanted])


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def save_deep_png(file, pixels, extra=b""):
    """Of 16-bit colours, which Pillow cannot write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    Path(file).write_bytes(b"\x89PNG\r\n\x1a\n" + header + extra + body)


def test_deep_colours_of_small_values_are_not_black():
    pixels = np.dstack([RAMP, RAMP // 2, RAMP // 3])
    save_deep_png("a.png", pixels)
    np.testing.assert_array_equal(read("a.png")["x"][0], pixels.transpose(2, 0, 1)[::-1])
    with pytest.raises(ValueError, match="a.png has 16-bit colours"):
        caffe.io.load_image("a.png")


def test_flaws_in_the_extras_of_a_png_draw_no_message(capfd):
    flaws = chunk(b"iCCP", b"bad\0\0" + zlib.compress(bytes(200))) + chunk(b"tIME", b"?")
    save_deep_png("a.png", np.dstack([RAMP * 257] * 3), flaws)
    np.testing.assert_array_equal(read("a.png")["x"][0], [RAMP] * 3)
    assert "libpng" not in capfd.readouterr().err


@pytest.mark.parametrize("damage", ["cut", "changed", "header"])
def test_a_damaged_png_is_an_error_and_nothing_else(damage, capfd):
    picture().save("a.png")
    sound = Path("a.png").read_bytes()
    at = 20 if damage == "header" else len(sound) // 2
    Path("a.png").write_bytes(sound[:at] + (b"" if damage == "cut" else b"??" + sound[at + 2 :]))
    with pytest.raises(caffe.Error, match=r"a.png: it is damaged \(PNG: "):
        read("a.png")
    assert "libpng" not in capfd.readouterr().err


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_a_png_of_any_kind_has_the_colours_that_pillow_gives(mode):
    picture(37, 21).convert(mode).save("a.png")
    np.testing.assert_array_equal(read("a.png")["x"][0], planes(Image.open("a.png")))


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("encoding", ["png", "jpg"])
def test_records_are_encoded_as_pillow_would(encoding, mode):
    lmdb = pytest.importorskip("lmdb")
    source, wanted = ("a.jpg", "b.png") if encoding == "png" else ("a.png", "b.jpg")
    picture().convert(mode).save(source)
    Image.open(source).save(wanted, quality=95)
    Path("list").write_text(f"{source} 0\n")
    log_of(
        "convert_imageset", f"--encode_type={encoding}", f"--gray={mode == 'L'}", "", "list", "db"
    )
    with lmdb.open("db") as db, db.begin() as records:
        (record,) = records.cursor().iternext(keys=False)
    got = Image.open(io.BytesIO(caffe.proto.caffe_pb2.Datum.FromString(record).data))
    assert got.format == Image.open(wanted).format
    np.testing.assert_array_equal(got, Image.open(wanted))


def test_stretching_gives_the_bytes_of_opencv():
    cv2 = pytest.importorskip("cv2")
    random = np.random.default_rng(0)
    Path("list").write_text("a.png 0\n")
    for height, width, *new in [(64, 32, 32, 16), (1, 1, 5, 3), *random.integers(1, 90, (40, 4))]:
        pixels = random.integers(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels[..., ::-1]).save("a.png")
        Path("net").write_text(
            "layer { type: 'ImageData' top: ['x', 'y'] image_data_param { source: 'list' "
            f"new_height: {new[0]} new_width: {new[1]} }} }}"
        )
        got = caffe.Net("net", caffe.TEST).forward()["x"][0].transpose(1, 2, 0)
        np.testing.assert_array_equal(got, cv2.resize(pixels, new[::-1]))


def test_load_image_keeps_floats():
    depths = np.float32(RAMP / 7 - 3)
    Image.fromarray(depths).save("a.tif")
    np.testing.assert_array_equal(caffe.io.load_image("a.tif"), np.dstack([depths] * 3))


def test_load_image_takes_a_web_address(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    picture(4, 3).save("a.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        got = caffe.io.load_image(f"http://127.0.0.1:{server.server_port}/a.png")
    np.testing.assert_allclose(255 * got, picture(4, 3), atol=1e-4)


def save_blocks(file, across, down):
    """A JPEG of flat, random blocks, whose luma is sampled that many times as finely as its colour."""

    def segment(marker, data):
        return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + bytes(data)

    random, bits, last = np.random.default_rng(0), "", [0, 0, 0]
    for _ in range(192 // (8 * across) * (192 // (8 * down))):
        for component in [0] * (across * down) + [1, 2]:
            level = int(random.integers(-60, 60))
            step, last[component] = level - last[component], level
            size = abs(step).bit_length()
            value = f"{step if step > 0 else step + 2**size - 1:0{size}b}" if size else ""
            bits += f"{size:04b}{value}0"  # A DC code of 4 bits, and the 1-bit end of the block.
    bits += "1" * (-len(bits) % 8)
    Path(file).write_bytes(
        b"\xff\xd8"
        + segment(0xDB, [0] + [8] * 64)
        + segment(0xC0, [8, 0, 192, 0, 192, 3, 1, 16 * across + down, 0, 2, 17, 0, 3, 17, 0])
        + segment(0xC4, [0x00, 0, 0, 0, 9] + [0] * 12 + list(range(9)))
        + segment(0xC4, [0x10, 1] + [0] * 15 + [0])
        + segment(0xDA, [3, 1, 0, 2, 0, 3, 0, 0, 63, 0])
        + int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
        + b"\xff\xd9"
    )


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "sampling", [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (4, 2), (2, 4), (3, 2)]
)
def test_a_crop_is_a_window_of_the_whole_jpeg_at_any_sampling_and_scale(sampling, shrink):
    save_blocks("a.jpg", *sampling)
    whole = Image.open("a.jpg")
    whole.draft("RGB", (192 // shrink,) * 2)
    windows = np.lib.stride_tricks.sliding_window_view(planes(whole), (3, 6, 6))
    for crop in read("a.jpg", f"resize: {192 // shrink} crop_size: 6", caffe.TRAIN, 12)["x"]:
        assert abs(windows - crop).max((3, 4, 5)).min() <= 1


@pytest.mark.parametrize("damage", [b"\xff\xd3", bytes(400)], ids=["marker", "zeros"])
def test_a_corrupt_jpeg_is_named_once(damage):
    picture().save("good.jpg")
    sound = Path("good.jpg").read_bytes()
    Path("bad.jpg").write_bytes(sound[:1500] + damage + sound[1500:])
    Path("list").write_text("good.jpg 0\nbad.jpg 0\n")
    Path("net").write_text(
        "layer { type: 'ImageData' top: ['x', 'y'] image_data_param { source: 'list' } }"
    )
    logs = [
        log_of("caffe", "time", "--model=net", "--iterations=5"),
        log_of("convert_imageset", "", "list", "db"),
        log_of("convert_imageset", "--encoded", "", "list", "encoded"),
    ]
    Path("net").write_text(
        "layer { type: 'Data' top: 'x' data_param { source: 'encoded' batch_size: 2 } }"
    )
    for log in *logs, log_of("caffe", "time", "--model=net", "--iterations=5"):
        (line,) = (line for line in log.splitlines() if "Corrupt JPEG data" in line)
        assert "bad.jpg" in line and "good.jpg" not in log
