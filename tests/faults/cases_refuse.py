"""Bad input: a prompt, clean exit whose message names the culprit. Each case differs from its twin in one way."""

from __future__ import annotations

from dataclasses import replace

import formats
from checks import refuse
from formats import Datum, noise, png
from harness import Case
from project import (
    DB,
    LIST,
    MEAN,
    MODEL,
    NET,
    NEW_DB,
    RECORDS,
    SHAPES,
    SOLVER,
    convert,
    database,
    done,
    edit,
    image_data,
    layer,
    list_text,
    mean,
    record,
    remove,
    resume,
    score,
    snapshot,
    steps,
    train,
    trained_until,
    truncate,
    write,
)  # fmt: skip


def bad_net(name: str, old: str, new: str, *words: str) -> Case:
    return refuse(name, train(), edit(NET, old, new), NET, *words)


def bad_layer(name: str, text: str, old: str, new: str, *words: str) -> Case:
    """Adds a valid layer to both twins, and spoils it in one."""
    silence = 'name: "drain" type: "Silence" bottom: "extra"'
    return refuse(
        name, train(), edit(NET, old, new), NET, *words, given=steps(layer(text), layer(silence))
    )


def bad_solver(name: str, old: str, new: str, *words: str) -> Case:
    return refuse(name, train(), edit(SOLVER, old, new), SOLVER, *words)


LFS_POINTER = (
    f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5a' * 32}\nsize 243862418\n"
)
STATE, STATE_WEIGHTS = snapshot(5, "solverstate"), snapshot(5, "caffemodel")
ENLARGE = convert("--resize_width=64", "--resize_height=64")
ODD_IMAGE = noise(0, 13, 11)
ODD_SIZE = record(14, Datum.of(ODD_IMAGE, 0))
ODD_RECORD = "pic14.png|14|15"  # Its key or its position.

CASES = [
    refuse("cli-unknown-command", train(), replace(train(), argv=("caffe", "trian", f"--solver={SOLVER}")), "trian"),
    refuse("cli-unknown-flag", train(), train(f"--wieghts={MODEL}"), "wieghts"),
    refuse("cli-solver-missing", train(), train(solver="sovler.prototxt"), "sovler.prototxt"),
    refuse("cli-no-such-gpu", train(), train("--gpu=97"), "gpu|cuda"),
    refuse("cli-model-and-weights-swapped", score(), score(model=MODEL, weights=NET), f"{MODEL}|{NET}"),
    bad_solver("solver-unknown-field", "momentum", "momentun", "momentun"),
    bad_solver("solver-decimal-comma", "base_lr: 0.01", "base_lr: 0,01", "base_lr|9"),
    bad_solver("solver-unknown-policy", '"fixed"', '"fixd"', "fixd"),
    bad_solver("solver-step-without-stepsize", '"fixed"', '"step" gamma: 0.1', "stepsize"),
    bad_solver("solver-unknown-type", "momentum:", 'type: "Adan" momentum:', "Adan"),
    bad_net("net-unclosed-brace", 'top: "loss" }', 'top: "loss"', "}|brace|end of|eof|closed|21|22"),
    bad_net("net-unknown-field", "pool: MAX", "pool: MAX strides: 1", "strides", "pool_a|14"),
    refuse("net-curly-quotes", train(), edit(NET, '"relu_a"', "“relu_a”"), NET, "11", may_cope=True),
    bad_net("net-unknown-type", '"Pooling"', '"Poolling"', "pool_a", "Poolling"),
    bad_net("net-unknown-bottom", 'bottom: "pooled"', 'bottom: "poolde"', "fc_out", "poolde"),
    bad_net("net-loss-without-label", ' bottom: "label"', "", "xent", "bottom|label|input"),
    bad_net("net-kernel-larger-than-input", "kernel_size: 3", "kernel_size: 17", "conv_a", "kernel", "17"),
    bad_net("net-stride-zero", "kernel_size: 3", "kernel_size: 3 stride: 0", "conv_a", "stride"),
    bad_net("net-group-does-not-divide", "kernel_size: 3", "kernel_size: 3 group: 2", "conv_a", "group"),
    bad_net("net-batch-size-zero", "batch_size: 4", "batch_size: 0", "feed", "batch_size|batch size"),
    bad_layer(
        "net-concat-shapes-differ",
        'name: "join_b" type: "Concat" bottom: "pooled" bottom: "pooled" top: "extra"',
        'bottom: "pooled" top: "extra"', 'bottom: "edges" top: "extra"',
        "join_b", "3", "6",
    ),
    bad_layer(
        "net-too-large-for-memory",
        'name: "giant" type: "DummyData" top: "extra" dummy_data_param { shape { dim: 1 dim: 3 dim: 224 dim: 224 } }',
        "dim: 1 ", "dim: 900000000 ",
        "giant|extra", "memory|large|big|exceed|allocat",
    ),
    refuse(
        "net-convolution-in-place", train(), edit(NET, '"mixed"', '"pooled"'), NET, "conv_b",
        given=steps(
            edit(NET, 'bottom: "pooled"', 'bottom: "mixed"'),
            layer(
                'name: "conv_b" type: "Convolution" bottom: "pooled" top: "mixed" '
                'convolution_param { num_output: 4 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } }'
            ),
        ),
        may_cope=True,
    ),
    refuse("data-db-missing", train(), edit(NET, DB, "trian_db"), "trian_db"),
    refuse("data-db-empty", train(), database([]), DB),
    refuse("data-db-half-copied", train(), truncate(f"{DB}/data.mdb", 0.5), DB),
    refuse("data-db-holds-raw-files", train(), database([png(noise(0))] * 5), DB),
    refuse("data-backend-omitted", train(), edit(NET, " backend: LMDB", ""), DB, "lmdb", may_cope=True),
    refuse("data-sizes-differ", train(), ODD_SIZE, DB, ODD_RECORD, "13|11"),
    bad_net("data-crop-larger-than-image", "scale: 0.0039", "scale: 0.0039 crop_size: 227", "feed", "crop", "227"),
    refuse(
        "data-mean-of-another-size", train(), write(MEAN, formats.blob((1, 3, 32, 32))), MEAN, "32",
        given=steps(write(MEAN, formats.blob((1, 3, 8, 8))), edit(NET, "scale:", f'mean_file: "{MEAN}" scale:')),
    ),
    refuse("data-label-too-large", train(), record(9, RECORDS[9]._replace(label=37)), "xent", "label", "37"),
    refuse("data-listed-image-missing", train(), remove("images/pic13.png"), "pic13.png", given=image_data()),
    refuse("weights-truncated", score(), truncate(MODEL, 0.7), MODEL),
    refuse("weights-empty-file", score(), write(MODEL, b""), MODEL),
    refuse("weights-lfs-pointer", score(), write(MODEL, LFS_POINTER), MODEL, "lfs|text|download"),
    refuse(
        "weights-no-layer-matches", train(f"--weights={MODEL}"),
        write(MODEL, formats.caffemodel({f"net/{name}": shapes for name, shapes in SHAPES.items()})), MODEL,
    ),
    refuse(
        "weights-shape-differs", train(f"--weights={MODEL}"),
        write(MODEL, formats.caffemodel({**SHAPES, "fc_out": [(21, 36), (21,)]})), MODEL, "fc_out", "21",
    ),
    refuse(
        "resume-given-caffemodel", resume(5), train(f"--snapshot={STATE_WEIGHTS}"),
        "run_iter_5.caffemodel", "solverstate|solver state|-weights", given=trained_until(5), may_cope=True,
    ),
    refuse("resume-state-truncated", resume(5), truncate(STATE, 0.4), "run_iter_5.solverstate", given=trained_until(5)),
    refuse("convert-list-missing", convert(), convert(listing="lsit.txt"), "lsit.txt"),
    refuse("convert-no-image-found", convert(), convert(root="imgaes/"), "imgaes"),
    refuse("convert-db-exists", convert(), done(convert()), NEW_DB, "exist|already"),
    refuse("convert-class-names-as-labels", convert(), write(LIST, list_text("{name} sandal\n")), LIST, "sandal"),
    refuse("convert-check-size", convert("--check_size"), write("images/pic14.png", png(ODD_IMAGE)), "pic14.png"),
    refuse("convert-disk-full", ENLARGE, replace(ENLARGE, file_limit=100_000), NEW_DB),
    refuse("mean-db-empty", mean(), database([]), DB),
    refuse("mean-sizes-differ", mean(), ODD_SIZE, ODD_RECORD, "13|11"),
]  # fmt: skip
