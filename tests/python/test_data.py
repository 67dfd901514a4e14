"""Databases and HDF5 files that other programs wrote, and data layers that work together."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD
from PIL import Image

import caffe
from caffe.proto import caffe_pb2

h5py = pytest.importorskip("h5py")
lmdb = pytest.importorskip("lmdb")


def net_of(text, phase=caffe.TRAIN):
    Path("net").write_text(text)
    return caffe.Net("net", phase)


def item(number):
    """All pixels differ, so a crop tells its item, its place and whether it is mirrored."""
    return (np.arange(16, dtype=np.uint8) + 16 * number).reshape(1, 4, 4)


def database(name, count=12):
    with lmdb.open(name) as db, db.begin(write=True) as records:
        for i in range(count):
            records.put(b"%08d" % i, caffe.io.array_to_datum(item(i), i).SerializeToString())
    return f"type: 'Data' data_param {{ source: '{name}'"


def image_list(name):
    Path(name).mkdir()
    for i in range(12):
        Image.fromarray(item(i)[0]).save(f"{name}/{i}.png")
    Path("list").write_text("".join(f"{i}.png {i}\n" for i in range(12)))
    fields = f"source: 'list' root_folder: '{name}/' is_color: false"
    return f"type: 'ImageData' image_data_param {{ {fields}"


def level_db(name):
    image_list("images")
    command = [BUILD / "tools/convert_imageset", "--gray", "--backend=leveldb", "images", "list"]
    subprocess.run([*command, name], check=True)
    return f"type: 'Data' data_param {{ source: '{name}'"


def hdf5_files(name, ends=(12,)):
    for first, end in zip((0, *ends), ends):
        with h5py.File(f"{name}{end}.h5", "w") as file:
            file[name] = [item(i) for i in range(first, end)]
            file[name + "_label"] = np.arange(first, end)
    Path(name).write_text("".join(f"{name}{end}.h5\n" for end in ends))
    return f"type: 'HDF5Data' hdf5_data_param {{ source: '{name}'"


def layer(name, source, fields="shuffle: true", more=""):
    tops = f"name: '{name}' top: ['{name}', '{name}_label']"
    return f"layer {{ {tops} {source} batch_size: 8 {fields} }} {more} }}\n"


def read(net, passes=6):
    batches = [{name: top.copy() for name, top in net.forward().items()} for _ in range(passes)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


@pytest.mark.parametrize(
    ("first", "second"), [(database, database), (image_list, image_list), (image_list, database)]
)
def test_sources_of_one_length_shuffle_crop_and_mirror_in_step(first, second, capfd):
    transform = "transform_param { crop_size: 2 mirror: true }"
    text = layer("a", first("a"), more=transform) + layer("b", second("b"), more=transform)
    got = read(net_of(text))
    np.testing.assert_array_equal(got["a"], got["b"])
    epochs = got["a_label"].reshape(4, 12)
    assert (np.sort(epochs) == np.arange(12)).all() and len(set(map(tuple, epochs))) == 4
    assert len(set(got["a"][:, 0, 0, 0] % 16)) > 6
    assert 0 < (got["a"][:, 0, 0, 0] > got["a"][:, 0, 0, 1]).mean() < 1

    capfd.readouterr()
    command = [BUILD / "tools/caffe", "time", "--model=net", "--iterations=1"]
    subprocess.run(command, check=True, env=os.environ | {"GLOG_minloglevel": "0"})
    assert 'Layers "a", "b" each read 12 items, so they are paired' in capfd.readouterr().err


@pytest.mark.parametrize(
    ("first", "fields", "second", "is_shuffled"),
    [
        (database, "", hdf5_files, True),
        (lambda name: hdf5_files(name, (5, 12)), "", database, True),
        (lambda name: hdf5_files(name, (5, 12)), "", lambda n: hdf5_files(n, (3, 9, 12)), True),
        (image_list, "rand_skip: 1000", database, True),
        (level_db, "", database, False),
    ],
)
def test_sources_of_any_kinds_follow_the_one_that_shuffles(first, fields, second, is_shuffled):
    got = read(net_of(layer("a", first("a"), fields) + layer("b", second("b"))))
    np.testing.assert_array_equal(got["a"], got["b"])
    np.testing.assert_array_equal(got["a"], [item(int(i)) for i in got["b_label"]])
    assert set(got["a_label"]) == set(range(12))
    assert (np.diff(got["a_label"]) % 12 != 1).any() == is_shuffled


@pytest.mark.parametrize(
    ("second", "more"),
    [
        (lambda: database("./a/"), ""),
        (lambda: database("b", 13), ""),
        (lambda: database("b"), "paired: false"),
    ],
)
def test_other_layers_stay_independent(second, more):
    got = read(net_of(layer("a", database("a")) + layer("b", second(), more=more)))
    assert (got["a_label"] == got["b_label"]).mean() < 0.5


def test_two_pairs_on_the_same_sources_are_independent_of_each_other():
    a, b = database("a"), database("b")
    got = read(net_of(layer("a", a) + layer("c", a) + layer("b", b) + layer("d", b)))
    assert (got["a"] == got["b"]).all() and (got["c"] == got["d"]).all()
    assert (got["a_label"] == got["c_label"]).mean() < 0.5


@pytest.mark.parametrize("was_paired", [False, True])
def test_a_state_resumes_in_its_own_order(was_paired):
    """One from before layers were paired is like one of a net with paired: false."""
    a, b = database("a"), database("b")
    Path("solver").write_text("net: 'net' base_lr: 0 lr_policy: 'fixed' snapshot_prefix: 's'")

    def solver(more):
        Path("net").write_text(layer("a", a) + layer("b", b, more=more))
        return caffe.get_solver("solver")

    first = solver("" if was_paired else "paired: false")
    first.step(2)
    first.snapshot()
    wanted = read(first.net)
    assert (wanted["a"] == wanted["b"]).all() == was_paired
    second = solver("")
    second.restore("s_iter_2.solverstate")
    np.testing.assert_equal(read(second.net), wanted)


@pytest.mark.parametrize("version", [0, 1])
def test_an_lmdb_may_end_before_its_freed_pages_but_not_before_its_records(version):
    kept = {}
    with lmdb.open("db", map_size=1 << 28, lib_version=version) as db:
        for first in range(0, 400, 100):
            with db.begin(write=True) as records:
                for i in range(first, first + 100):
                    # Keys of odd and even sizes; values within their page and on others.
                    kept[i] = np.full((1, 100, 200 if i % 3 != 1 else 2), i % 256, np.uint8)
                    key = b"%08d" % i + b"x" * (i % 2)
                    records.put(key, caffe.io.array_to_datum(kept[i], i).SerializeToString())
                records.put(b"last", bytes(100_000))
                records.delete(b"last")
        claimed = (db.info()["last_pgno"] + 1) * db.stat()["psize"]
    size = os.path.getsize("db/data.mdb")
    assert size < claimed or version == 1
    text = "layer { type: 'Data' top: ['x', 'y'] data_param { source: 'db' batch_size: 1 } }"
    net = net_of(text)
    for i, pixels in kept.items():
        np.testing.assert_equal(net.forward(), {"x": pixels[None], "y": [i]})
    del net
    os.truncate("db/data.mdb", size * 9 // 10)
    with pytest.raises(caffe.Error, match="cut short"):
        net_of(text)


ROWS = "layer { type: 'HDF5Data' top: 'y' hdf5_data_param { source: 'list' batch_size: 4 } }"


def test_hdf5_files_may_differ_in_axes_of_size_one():
    for name, rows in ("a", [0, 1]), ("b", [[2], [3]]):
        with h5py.File(name, "w") as file:
            file["y"] = rows
    Path("list").write_text("a\nb\n")
    assert net_of(ROWS).forward()["y"].tolist() == [0, 1, 2, 3]


def test_an_unknown_compression_is_named():
    with h5py.File("a", "w") as file:
        file.create_dataset("y", data=np.ones((4, 256)), compression="lzf")
    Path("list").write_text("a\n")
    with pytest.raises(caffe.Error, match='"y" is compressed with "lzf"'):
        net_of(ROWS).forward()


WRITER = """
layer { type: 'DummyData' top: ['x', 'y']
        dummy_data_param { shape { dim: [2, 3] } data_filler { value: 7 } } }
layer { type: 'HDF5Output' bottom: ['x', 'y'] hdf5_output_param { file_name: 'out' } }"""


@pytest.mark.parametrize("command", [["summary", "--plan"], ["time", "--iterations=1"]])
def test_timing_a_net_leaves_its_hdf5_output_alone(command):
    Path("net").write_text(WRITER)
    Path("out").write_text("results")
    subprocess.run([BUILD / "tools/caffe", *command, "--model=net"], check=True)
    assert Path("out").read_text() == "results" and sorted(os.listdir()) == ["net", "out"]


@pytest.mark.parametrize(
    "script",
    [
        "fork(); net = make(); run(net); os._exit(0)",
        "net = make(); fork(); run(net); os._exit(0)",
        "net = make(); run(net); ctypes.CDLL(None).exit(0)",
        "net = make(); run(net); fork(); sys.exit()",
    ],
)
def test_hdf5_output_is_written_however_a_process_ends_well(script):
    Path("net").write_text(WRITER)
    helpers = """
import ctypes, os, sys
def make():
    import caffe
    return caffe.Net('net', caffe.TEST)
def run(net):
    for _ in range(3): net.forward()
def fork():
    if os.fork(): sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", helpers + script], check=True, timeout=60)
    with h5py.File("out") as file:
        np.testing.assert_array_equal(file["data"], np.full((6, 3, 1, 1), 7))
    assert sorted(os.listdir()) == ["net", "out"]


def test_a_mean_file_needs_no_num():
    blob = caffe_pb2.BlobProto(channels=1, height=4, width=4, data=range(16))
    Path("mean").write_bytes(blob.SerializeToString())
    net = net_of(layer("a", database("a"), "", "transform_param { mean_file: 'mean' }"))
    assert (net.forward()["a"] == 16 * np.arange(8).reshape(8, 1, 1, 1)).all()
    np.testing.assert_array_equal(caffe.io.blobproto_to_array(blob), item(0)[None])
