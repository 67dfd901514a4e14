"""Writing files safely."""

import os
import tempfile

from .net import Path


def write_whole(path: Path, content: bytes) -> None:
    """The file appears under its name whole or not at all."""
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path) or ".") as folder:
        with open(draft := os.path.join(folder, "draft"), "wb") as file:
            file.write(content)
        os.replace(draft, path)
