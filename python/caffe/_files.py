"""Writing files safely."""

import os
import shutil
import tempfile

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
