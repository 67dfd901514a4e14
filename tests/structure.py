#!/usr/bin/env python3
"""Checks which folder includes which, and that only src/layers compares layer types as strings."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# A folder may include itself, include/, the folders listed for it, and whatever those may.
MAY_INCLUDE = {
    "include": [],
    "src/core": [],
    "src/formats": ["src/core"],
    "src/data": ["src/formats"],
    "src/ops": ["src/core"],
    "src/plan": ["src/ops"],
    "src/engines": ["src/plan"],  # The registry, and plain/.
    "src/engines/cpu": ["src/engines"],
    "src/engines/cuda": ["src/engines", "src/engines/cudnn"],
    "src/engines/cudnn": ["src/engines/cuda"],
    "src/engines/nccl": ["src/engines/cuda"],
    "src/runtime": ["src/plan"],
    "src/layers": ["src/ops", "src/data"],
    "src/net": ["src/runtime", "src/layers"],
    "src/solver": ["src/net"],
    "src/inference": ["src/net"],
    "src/classic": ["src/net"],
    "tools": [],
    "python": [],
    "matlab": [],
    "examples": [],
}

# The names of types in old files are part of those formats.
MAY_COMPARE_TYPES = ("src/layers/", "src/formats/upgrade.cpp")


def sources(folder):
    suffixes = {".h", ".hpp", ".cpp", ".cu", ".cuh"}
    return sorted(path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)


def name_of(path):
    return path.resolve().relative_to(ROOT).as_posix()


def folder_of(path):
    """The innermost folder of the table that holds a file, or else the file's own."""
    holders = [folder for folder in MAY_INCLUDE if name_of(path).startswith(folder + "/")]
    return max(holders, key=len, default=name_of(path.parent))


def reachable(folder):
    found, queue = {"include"}, [folder]
    while queue:
        if (current := queue.pop()) not in found:
            found.add(current)
            queue += MAY_INCLUDE[current]
    return found


def include_problems(path, line) -> Iterator[str]:
    if match := re.match(r'\s*#\s*include ["<]([^">]+)', line):
        places = [path.parent, ROOT / "src", ROOT / "include"]
        header = next((place / match[1] for place in places if (place / match[1]).is_file()), None)
        if header and folder_of(header) not in reachable(folder_of(path)):
            yield f"{folder_of(path)} may not include {name_of(header)}"


def comparison_pattern():
    """Matches a comparison with a layer type's name, or with an ending that several types have."""
    tables = "".join(path.read_text() for path in sources("src/layers"))
    types = re.findall(r'\{"(\w+)",\s+\{\d+, \w+\},', tables)
    if "Convolution" not in types:
        sys.exit("found no table of layer types in src/layers")
    name = '"(?:{})"'.format("|".join([*types, "Python", "Loss"]))
    return re.compile(rf"[=!]= {name}|{name} [=!]=|(?:_with|find|compare|strcmp)\([^()]*{name}")


def problems() -> Iterator[str]:
    comparison = comparison_pattern()
    for top in sorted({folder.partition("/")[0] for folder in MAY_INCLUDE}):
        for path in sources(top):
            if folder_of(path) not in MAY_INCLUDE:
                yield f"{name_of(path)}: its folder is not in the table of {name_of(Path(__file__))}"
                continue
            may_compare = name_of(path).startswith(MAY_COMPARE_TYPES)
            for number, line in enumerate(path.read_text().splitlines(), 1):
                place = f"{name_of(path)}:{number}: "
                yield from (place + problem for problem in include_problems(path, line))
                if not may_compare and comparison.search(line):
                    yield place + "it compares a layer's type; use a trait from src/layers/traits.h"


if __name__ == "__main__":
    found = list(problems())
    print(*found, f"{len(found)} problems", sep="\n")
    sys.exit(bool(found))
