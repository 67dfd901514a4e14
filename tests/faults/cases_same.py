"""Ordinary files as people really save and type them: the same result as the clean file."""

from __future__ import annotations

from checks import same, same_records
from formats import Datum, bmp, gray, jpeg, png, ppm
from harness import Box
from project import (
    DB,
    IMAGES,
    LIST,
    NAMES,
    NET,
    RECORDS,
    SOLVER,
    convert,
    edit,
    image_data,
    image_files,
    list_text,
    move,
    record,
    rewrite,
    steps,
    train,
    write,
)  # fmt: skip

BOM = "\ufeff"
LEVELS = [[20, 90, 160], [230, 55, 125]]
UPRIGHT = [[230, 20], [55, 90], [125, 160]]  # LEVELS turned clockwise, as EXIF orientation 6 asks.
AWKWARD_DB = "mes données/学习"
AWKWARD_NAMES = [f"été à Zürich/写真 {index}, copy (2).png" for index in range(len(IMAGES))]


def absolute_paths(box: Box) -> None:
    box.write("absolute.txt", list_text(names=[str(box / f"images/{name}") for name in NAMES]))


CASES = [
    same_records("list-crlf", write(LIST, list_text("{name} {label}\r\n"))),
    same_records("list-bom", write(LIST, BOM + list_text())),
    same_records("list-no-final-newline", write(LIST, list_text().rstrip())),
    same_records("list-trailing-spaces", write(LIST, list_text("{name} {label} \n"))),
    same_records("list-aligned-columns", write(LIST, list_text("{name}    {label}\n"))),
    same_records("list-tabs", write(LIST, list_text("{name}\t{label}\n"))),
    same_records("list-commas", write(LIST, list_text("{name},{label}\n"))),
    same_records("list-spaces-and-accents-in-paths", image_files(dict(zip(AWKWARD_NAMES, map(png, IMAGES))))),
    same_records("list-root-without-slash", convert(root="images")),
    same("list-absolute-paths", convert(), convert(root="/", listing="absolute.txt"), given=absolute_paths),
    same(
        "list-without-labels", convert(), write(LIST, list_text("{name}\n")),
        given=write(LIST, list_text("{name} 0\n")), expect=[datum._replace(label=0) for datum in RECORDS],
    ),
    same(
        "image-upper-case-extensions", convert("--encoded"),
        image_files({name.upper(): png(image) for name, image in zip(NAMES, IMAGES)}),
    ),
    same_records("image-bmp-ppm-and-wrong-extension", image_files({
        f"{index}.{suffix}": save(IMAGES[index])
        for index, (suffix, save) in zip(range(len(IMAGES)), [("bmp", bmp), ("ppm", ppm), ("jpg", png)] * 8)
    })),
    same_records("image-alpha-16-bit-and-palette", image_files({
        name: png(image, mode) for name, image, mode in zip(NAMES, IMAGES, ["rgba", "rgb16", "palette"] * 8)
    })),
    same(
        "image-grayscale", convert(), image_files({"a.png": png(gray(LEVELS), "gray")}),
        given=image_files({"a.png": png(gray(LEVELS))}), expect=[Datum.of(gray(LEVELS), 1)],
    ),
    same(
        "image-exif-orientation", convert(), image_files({"IMG_0001.JPG": jpeg(LEVELS, orientation=6)}),
        given=image_files({"a.png": png(gray(UPRIGHT, 8))}), expect=[Datum.of(gray(UPRIGHT, 8), 1)],
    ),
    same("imagedata-blank-lines", train(), write(LIST, list_text("{name} {label}\n\n")), given=image_data()),
    same("imagedata-bom-tabs-crlf", train(), write(LIST, BOM + list_text("{name}\t{label}\r\n")), given=image_data()),
    same("imagedata-root-without-slash", train(), edit(NET, '"images/"', '"images"'), given=image_data()),
    same(
        "prototxt-crlf-and-tabs", train(),
        steps(edit(NET, "  ", "\t"), edit(NET, "\n", "\r\n"), edit(SOLVER, "\n", "\r\n")),
    ),
    same("prototxt-bom", train(), steps(*(rewrite(name, lambda data: BOM.encode() + data) for name in (NET, SOLVER)))),
    same(
        "prototxt-accents-in-paths-and-comments", train(),
        steps(move(DB, AWKWARD_DB), edit(NET, DB, AWKWARD_DB), edit(NET, "# more layers", "# “tête” 层")),
    ),
    same(
        "prototxt-ignore-label-beyond-classes", train(),
        steps(record(9, RECORDS[9]._replace(label=255)), edit(NET, "ignore_label: -1", "ignore_label: 255")),
        given=steps(
            record(9, RECORDS[9]._replace(label=-1)),
            edit(NET, 'top: "loss"', 'top: "loss" loss_param { ignore_label: -1 }'),
        ),
    ),
]  # fmt: skip
