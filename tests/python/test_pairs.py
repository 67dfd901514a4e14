"""ImagePairData and SegmentationEvaluate."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from one_layer import normal, one_layer
from PIL import Image

import caffe
from caffe.proto import caffe_pb2

CLASSES = np.kron([[1, 2, 3], [4, 5, 6]], np.ones((10, 10))).astype(np.uint8)
FOLDERS = 'source: "images/" target_folder: "masks"'


@pytest.fixture(autouse=True)
def pair(scratch):
    """The image is 40 times its mask, whose palette has nothing to do with the classes."""
    for folder in "images", "masks":
        Path(folder).mkdir()
    Image.fromarray(CLASSES * 40).save("images/a b.png")
    mask = Image.fromarray(CLASSES)
    mask.putpalette([255, 0, 9] * 256)
    mask.save("masks/a b.PNG")


def read(fields=FOLDERS, transform="", phase=caffe.TRAIN):
    Path("net").write_text(
        f"""layer {{ type: "ImagePairData" top: "data" top: "label" transform_param {{ {transform} }}
                     image_data_param {{ batch_size: 20 {fields} }} }}"""
    )
    tops = caffe.Net("net", phase).forward()
    return tops["data"].copy(), tops["label"].copy()


@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
@pytest.mark.parametrize(
    ("fields", "transform", "share"),
    [
        ("", "crop_size: 16 pad: 3 mirror: true", 1),
        ("", "crop_h: 24 crop_w: 25 mirror: true", 1),
        # The central crop has 6 rows and 4 columns that are not beside another class.
        ("", "resize: 10 crop_size: 8 pad: 1 mirror: true", 6 * 4 / 64),
        ("", "random_resized_crop { min_area: 0.3 } crop_size: 40 mirror: true", 0.8),
        ("new_height: 30 new_width: 51", "crop_size: 40 mirror: true", 0.8),
    ],
)
def test_a_mask_follows_its_image(engine, fields, transform, share, phase):
    images, masks = read(f"{FOLDERS} {fields}", transform, phase)
    assert set(np.unique(masks)) <= {1, 2, 3, 4, 5, 6, 255}
    assert_array_equal(masks == 255, images[:, :1] == 0)
    # Resampling blends the image where classes meet.
    errors = np.abs(np.where(masks == 255, 0, masks * 40) - images)
    assert (errors <= 1).mean() >= share
    assert errors.max() <= 100
    assert len(np.unique(masks, axis=0)) > 1


@pytest.mark.parametrize("line", ["{} {}", '"{}", "{}"', "{}\t{}\r\n\r\n# A comment"])
def test_a_list_names_masks_of_16_bits(line):
    Image.fromarray(CLASSES * np.uint16(1000)).save("masks/deep.png")
    Path("list").write_text(line.format("images/a b.png", "masks/deep.png"), "utf-8-sig")
    assert_array_equal(read('source: "list"')[1][0, 0], CLASSES * 1000.0)


def test_a_target_image_is_transformed_like_its_input(engine):
    same = 'source: "images" target_folder: "images" target: '
    transform = "random_resized_crop {} crop_size: 9 mirror: true scale: 0.5 mean_value: [1, 2, 3]"
    images, targets = read(same + "COLOR", transform)
    assert_array_equal(images, targets)
    images, targets = read(same + "GRAY", transform)
    assert_allclose(images[:, :1] + 0.5, targets)


def test_what_is_no_pair_is_named():
    Image.fromarray(CLASSES[1:]).save("masks/a b.PNG")
    with pytest.raises(caffe.Error, match="a b.PNG: it has 19 x 30 pixels, but its image has 20"):
        read()
    Image.new("RGB", (30, 20)).save("masks/a b.PNG")
    with pytest.raises(caffe.Error, match="a b.PNG: it has colours"):
        read()
    Image.new("RGB", (30, 20)).save("images/c.jpg")
    with pytest.raises(caffe.Error, match="c.jpg has no file of its name"):
        read()
    Path("list").write_text("\nimages/c.jpg masks/c.png")
    with pytest.raises(caffe.Error, match="list:2: .* is not two files that exist"):
        read('source: "list"')


def test_a_test_gives_the_mean_intersection_over_union(engine):
    scores = normal(2, 4, 30, 50)
    scores[:, 3] = -9  # A class that never occurs does not count.
    labels = np.random.default_rng(0).choice([0, 1, 2, 255], (2, 1, 30, 50))
    net = one_layer("SegmentationEvaluate", "accuracy_param { ignore_label: 255 }", scores, labels)
    truth, guess = (
        x[labels[:, 0] != 255][:, None] == range(4) for x in (labels[:, 0], scores.argmax(1))
    )
    wanted = np.c_[(truth & guess).sum(0), (truth | guess).sum(0)]
    assert_array_equal(net.forward()["y0"], wanted)

    Path("solver").write_text(
        """net: "net.prototxt" test_iter: 2 test_interval: 1 keep_best: "y0"
           eval_type: "segmentation" snapshot_prefix: "s" """
    )
    solver = caffe.get_solver("solver")
    solver.test_nets[0].forward(x0=scores, x1=labels)
    solver.solve()
    solver.snapshot()
    state = caffe_pb2.SolverState.FromString(Path("s_iter_0.solverstate").read_bytes())
    assert state.best_score == pytest.approx(np.mean(wanted[:3, 0] / wanted[:3, 1]))
