"""Writes the benchmark nets, or those of the zoo, as prototxt files in the current folder.

usage: write_nets.py bench FOLDER | write_nets.py zoo FOLDER
"""

import importlib
import json
import re
import sys
import tarfile
import types
from pathlib import Path

kind, folder = sys.argv[1], Path(sys.argv[2])
if kind == "bench":
    sys.path.insert(0, str(folder))
    sys.modules["compare"] = types.ModuleType("compare")  # It needs PyTorch, and the nets do not.
    from nets import FILLER, NETS

    classifiers = dict(NETS)
    importlib.import_module("kinds")  # It puts its own nets in NETS.
    for name, net in (classifiers | NETS).items():
        for job, batch in (("train", net.gpu_batch), ("infer", 1)):
            text = net.prototxt(batch, job == "train")
            Path(f"{name}_{job}.prototxt").write_text(text.replace(FILLER, ""))
else:
    with tarfile.open(folder / "models.tar.xz") as archive:
        texts = {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}
    for name, model in json.loads((folder / "expected.json").read_text()).items():
        text = texts[model["net"]]
        for pattern, replacement in model.get("edits", []):  # Data layers become Input layers.
            text = re.sub(pattern.encode(), replacement.encode(), text)
        job = "train" if model.get("phase") == "TRAIN" else "infer"
        Path(f"{name}_{job}.prototxt").write_bytes(text)
