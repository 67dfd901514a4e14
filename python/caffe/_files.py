"""Writing files safely."""

import contextlib
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

from ._caffe import Error
from .net import Path


def write_whole(path: Path, content: bytes) -> None:
    """The file appears under its name whole or not at all. A pipe or device is written into."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as file:
                file.write(content)
            return
        target = os.path.realpath(path)  # A link stays.
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
            with open(draft := os.path.join(folder, "draft"), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if os.path.exists(target):
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:  # It would name the draft, or no file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def require_room(folder: pathlib.Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Error(f"{folder} is in the way; remove it, or choose another --output")


@contextlib.contextmanager
def new_folder(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a draft of a new or empty folder. Its files appear together, or not at all."""
    folder = pathlib.Path(os.path.abspath(folder))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder if folder.exists() else folder.parent) as scratch:
        (draft := pathlib.Path(scratch, "draft")).mkdir()
        yield draft
        if folder.exists():
            for file in list(draft.iterdir()):
                file.rename(folder / file.name)
        else:
            draft.rename(folder)
