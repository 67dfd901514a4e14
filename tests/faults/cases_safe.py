"""Mishaps during a run: no work is lost, no file is corrupt, and no wrong result passes in silence."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

import formats
import project
from checks import (
    FOREVER,
    check_refusal,
    check_resumable,
    exact_resume,
    good_twin,
    interrupt,
    not_silent,
    stage,
    stops_on_nan,
    training,
)  # fmt: skip
from harness import Box, Case, require
from project import (
    LIST,
    MODEL,
    NET,
    NEW_DB,
    check_snapshots,
    convert,
    create,
    edit,
    image_data,
    image_files,
    layer,
    list_text,
    move,
    resume,
    score,
    setting,
    snapshots,
    steps,
    train,
    trained_until,
    truncate,
    write,
)  # fmt: skip

WHOLE_EPOCH_BATCH = edit(NET, "batch_size: 4", "batch_size: 23")
DROPOUT = layer(
    'name: "drop" type: "Dropout" bottom: "pooled" top: "pooled" dropout_param { dropout_ratio: 0.3 }'
)
AUGMENTED = steps(
    image_data("shuffle: true"), edit(NET, "scale:", "mirror: true crop_size: 7 scale:")
)
WIDE = edit(
    NET, "num_output: 3", "num_output: 40000"
)  # 6 MB of weights, so that writing them takes a while.
PHOTO = formats.jpeg([[(37 * x + 91 * y) % 256 for x in range(16)] for y in range(16)])


def same_seed(box: Box) -> None:
    def weights(name: str, seed: int) -> object:
        return train().succeed(
            create(box.inner(name), AUGMENTED, DROPOUT, setting("random_seed", seed))
        )[1]

    first = weights("first", 7)
    require(weights("second", 7) == first, "two runs with one seed gave different weights")
    require(weights("third", 8) != first, "two seeds gave the same weights")


def resume_after_move(outer: Box) -> None:
    _, expected = good_twin(outer, resume(5), trained_until(5))
    box = create(outer.inner("case"), trained_until(5), move("out", "kept/monday"))
    (box / "out").mkdir()
    _, weights = train("--snapshot=kept/monday/run_iter_5.solverstate").succeed(box)
    require(weights == expected, "the weights differ from those resumed in place")


def stops_on(number: signal.Signals) -> Callable[[Box], None]:
    def check(box: Box) -> None:
        check_resumable(box, interrupt(create(box), number))

    return check


def sighup(box: Box) -> None:
    with training(create(box)) as process:
        process.send(signal.SIGHUP)
        require(
            process.runs_until(lambda: snapshots(box, "solverstate"), "a snapshot"),
            "SIGHUP ended training",
        )
        later = f"Iteration {(snapshots(box, 'solverstate')[0] // 50 + 2) * 50}"
        require(
            process.runs_until(lambda: later in process.output, "more training"),
            "SIGHUP ended training",
        )
    check_snapshots(box)


def sigkill_during_snapshot(outer: Box) -> None:
    """Kills the run just as it starts on a new file, at six different files."""

    def killed_at(files: int) -> Box:
        box = create(outer.inner(f"kill-{files}"), WIDE, setting("snapshot", 1))
        with box.start(train().argv) as process:
            process.runs_until(lambda: len(os.listdir(box / "out")) >= files, "a snapshot")
        check_snapshots(box)
        return box

    last = [killed_at(files) for files in range(3, 9)][-1]
    states = snapshots(last, "solverstate")
    require(states, "no whole snapshot was written")
    check_resumable(last, states[-1])


def disk_full(job: project.Job, earlier: project.Step) -> Callable[[Box], None]:
    def check(box: Box) -> None:
        with stage("the earlier run"):
            create(box, WIDE, earlier)
        before = box.contents()
        check_refusal(box, box.run(job.argv, file_limit=1 << 20), before, ["run_iter_12"])

    return check


def snapshot_folder_missing(outer: Box) -> None:
    """With no periodic snapshots, the folder is first needed at the very end. Creating it passes too."""
    good_twin(outer, train())
    short, endless = (
        create(outer.inner("short")),
        create(outer.inner("endless"), setting("max_iter", FOREVER)),
    )
    for box in (short, endless):
        (box / "out").rmdir()
    if train().run(short).status == 0:
        project.weights_at(short, 12)
        return
    with stage("a long run must be refused at its start"):
        before = endless.contents()
        check_refusal(endless, train().run(endless), before, ["out/|'out'|\"out\"|`out`|/out"])


def sigkill_during_convert(box: Box) -> None:
    """A database under its final name is complete, so that nobody trains on part of the images unawares."""

    def bytes_written() -> int:
        try:
            return sum(
                path.stat().st_blocks * 512 for path in box.folder.rglob("*") if path not in inputs
            )
        except FileNotFoundError:  # A file was renamed meanwhile.
            return 0

    copies, job = 400, convert("--resize_width=32", "--resize_height=32")
    inputs = set(create(box, write(LIST, list_text() * copies)).folder.rglob("*"))
    with box.start(job.argv) as process:
        process.runs_until(lambda: bytes_written() > 10 << 20, "10 MiB of output")
    if not (box / NEW_DB).exists():
        with stage("running it again"):
            job.succeed(box)
    stored, listed = (
        len(project.parse(box, f"{NEW_DB}/data.mdb", formats.read_lmdb)),
        copies * len(project.NAMES),
    )
    require(stored == listed, f"{NEW_DB} looks finished but holds {stored} of {listed} images")


def fine_tune_new_head(box: Box) -> None:
    """Renaming the last layer is how Caffe users replace it, so it must not be refused."""
    frozen = edit(NET, 'name: "conv_a"', 'name: "conv_a" param { lr_mult: 0 } param { lr_mult: 0 }')
    create(
        box, frozen, edit(NET, '"fc_out"', '"fc_new"'), edit(NET, "num_output: 3", "num_output: 5")
    )
    train(f"--weights={MODEL}").succeed(box)
    kept = project.weights_at(box, 12).get("conv_a")
    require(
        kept == formats.read_caffemodel(box.read(MODEL))["conv_a"],
        "the frozen layer lost the given weights",
    )


CASES = [
    Case("SAFE", "same-seed-same-weights", same_seed),
    exact_resume(
        "resume-solver-history", WHOLE_EPOCH_BATCH, setting("type", '"Adam"'),
        setting("lr_policy", '"multistep" gamma: 0.5 stepvalue: 3 stepvalue: 8'),
    ),
    exact_resume("resume-data-position"),
    exact_resume("resume-dropout", WHOLE_EPOCH_BATCH, DROPOUT),
    exact_resume("resume-shuffle-crop-mirror", AUGMENTED, stops=[7]),
    Case("SAFE", "resume-after-moving-snapshots", resume_after_move),
    Case("SAFE", "sigint-snapshots-and-stops", stops_on(signal.SIGINT)),
    Case("SAFE", "sigterm-snapshots-and-stops", stops_on(signal.SIGTERM)),
    Case("SAFE", "sighup-snapshots-and-goes-on", sighup),
    Case("SAFE", "sigkill-during-snapshot", sigkill_during_snapshot),
    Case("SAFE", "sigkill-during-convert", sigkill_during_convert),
    Case("SAFE", "disk-full-keeps-older-snapshot", disk_full(resume(5), trained_until(5))),
    Case("SAFE", "disk-full-keeps-snapshot-of-same-name", disk_full(train(), trained_until(12))),
    Case("SAFE", "snapshot-folder-missing", snapshot_folder_missing),
    stops_on_nan("nan-loss-stops", setting("base_lr", "1e30")),
    Case("SAFE", "fine-tune-renamed-head", fine_tune_new_head),
    not_silent("warn-layer-without-weights", score(), edit(NET, '"conv_a"', '"conv_1"'), "conv_1"),
    not_silent("warn-corrupt-image", convert(), truncate("images/pic13.png", 0.5), "pic13.png"),
    not_silent(
        "warn-half-a-jpeg", convert(), truncate("images/beach.jpg", 0.6), "beach.jpg",
        given=image_files({"field.jpg": PHOTO, "beach.jpg": PHOTO}),
    ),
]  # fmt: skip
