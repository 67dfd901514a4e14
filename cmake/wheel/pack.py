"""pack.py STAGED DIST: makes the manylinux wheels of the package that is installed in STAGED.

The libraries that it needs are copied from this interpreter's conda environment. Their files and
symbols get names of Doppio's own, so they cannot be confused with another Protobuf, BLAS or C++
runtime in the same process, even one that was loaded globally.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from email.parser import Parser
from pathlib import Path

from scikit_build_core.build import prepare_metadata_for_build_wheel

ENVIRONMENT = Path(sys.prefix)
PLATFORM = "manylinux_2_28_x86_64"
# A process must have only one unwinder, so all use the system's libgcc. But Highway needs a
# conversion that old ones lack, and gets a copy, which comes later in the order of search.
LIBGCC = "libgcc_s.so.1"
VERSIONS = re.compile(rb"(?<=\0)((GLIBCXX|CXXABI|ZLIB)_|GCC_12)(?=[0-9.]+\0)")
GPU_MODULES = ["libdoppio_gpu.so", "libdoppio_nccl.so"]
NVIDIA_FOLDERS = ["cu13", "cudnn", "nccl"]
NVIDIA_LIBRARIES = ["libcublasLt.so.13", "libcudnn.so.9", "libnccl.so.2"]
NVIDIA_WHEELS = [
    "nvidia-cublas>=13.1.0.3,<14",
    "nvidia-cuda-nvrtc>=13,<14",
    "nvidia-cudnn-cu13>=9.19,<10",
    "nvidia-nccl-cu13>=2.28.9,<3",
]


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def needed(library: Path) -> list[str]:
    """The libraries that it links, other than those of the system and of NVIDIA."""
    names = run("patchelf", "--print-needed", library).split()
    if not library.name.startswith("libhwy"):
        names = [name for name in names if name != LIBGCC]
    return [name for name in names if (ENVIRONMENT / "lib" / name).exists()]


def private(name: str) -> str:
    return name.replace(".so", "-doppio.so", 1)


def defined_symbols(library: Path) -> set[str]:
    lines = run("x86_64-conda-linux-gnu-nm", "--dynamic", "--defined-only", library).splitlines()
    return {name.split("@")[0] for _, kind, name in map(str.split, lines) if kind != "A"}


def bundle(package: Path) -> list[str]:
    """Copies what the package links into its lib/, and returns the names that those had."""
    copied: list[str] = []
    waiting = list(package.rglob("*.so"))
    while waiting:
        library = waiting.pop()
        for name in needed(library):
            run("patchelf", "--replace-needed", name, private(name), library)
            if name not in copied:
                copy = package / "lib" / private(name)
                shutil.copyfile(ENVIRONMENT / "lib" / name, copy)
                run("x86_64-conda-linux-gnu-strip", "--strip-unneeded", copy)
                run("patchelf", "--set-soname", copy.name, copy)
                copied.append(name)
                waiting.append(copy)
    return copied


def isolate(package: Path) -> None:
    """Renames all symbols but Doppio's entry points, and has each library look only in lib/."""
    libraries = list(package.rglob("*.so*"))
    symbols = {
        symbol
        for library in libraries
        if library.name != private(LIBGCC)
        for symbol in defined_symbols(library)
        if symbol.startswith("_Z") or "-doppio" in library.name
    }
    with tempfile.NamedTemporaryFile("w") as names:
        names.writelines(f"{symbol} {symbol}.doppio\n" for symbol in sorted(symbols))
        names.flush()
        for library in libraries:
            folders = ["lib" if library.parent == package else "../lib"]
            if library.name in GPU_MODULES:
                folders += [f"../../nvidia/{folder}/lib" for folder in NVIDIA_FOLDERS]
            search = ":".join(f"$ORIGIN/{folder}" for folder in folders)
            run("patchelf", "--rename-dynamic-symbols", names.name, library)
            run("patchelf", "--force-rpath", "--set-rpath", search, library)
            # auditwheel takes these for versions of the system's libraries. The length must stay.
            library.write_bytes(VERSIONS.sub(lambda name: name[0].lower(), library.read_bytes()))


def copy_licences(libraries: list[str], folder: Path) -> None:
    files = {f"lib/{name}" for name in libraries}
    for path in (ENVIRONMENT / "conda-meta").glob("*.json"):
        record = json.loads(path.read_text())
        if files.isdisjoint(record["files"]):
            continue
        own = folder / record["name"]
        own.mkdir(parents=True)
        (own / "SOURCE").write_text(
            f"{record['name']} {record['version']}, from conda-forge: {record['license']}\n"
        )
        for text in Path(record["extracted_package_dir"]).glob("info/licenses/**/*"):
            if text.is_file():
                shutil.copy(text, own)


def pack(information: Path, dist: Path) -> None:
    """Makes a wheel of the folder that has this .dist-info. auditwheel checks it for PLATFORM."""
    (information / "WHEEL").write_text(
        "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: cp310-abi3-linux_x86_64\n"
    )
    excluded = [*NVIDIA_LIBRARIES]
    if information.name.startswith("doppio_caffe_cuda"):
        excluded += ["libcaffe.so", "*-doppio.so*"]
    with tempfile.TemporaryDirectory() as folder:
        run("wheel", "pack", "--dest-dir", folder, information.parent)
        options = [f"--plat={PLATFORM}", "--only-plat", f"--wheel-dir={dist}", "-z9"]
        options += [f"--exclude={name}" for name in excluded]
        run("auditwheel", "repair", *options, *Path(folder).iterdir())


def split_off_gpu(information: Path, folder: Path) -> Path:
    """Moves the GPU's modules to a distribution of their own, which the extra `cuda` requires."""
    (folder / "caffe/lib").mkdir(parents=True)
    for name in GPU_MODULES:
        shutil.move(information.parent / "caffe/lib" / name, folder / "caffe/lib")
    metadata = Parser().parsestr((information / "METADATA").read_text())
    version = metadata["Version"]
    metadata["Provides-Extra"] = "cuda"
    metadata["Requires-Dist"] = f'doppio-caffe-cuda=={version}; extra == "cuda"'
    (information / "METADATA").write_text(metadata.as_string())

    own = folder / f"doppio_caffe_cuda-{version}.dist-info"
    own.mkdir()
    lines = ["Metadata-Version: 2.1", "Name: doppio-caffe-cuda", f"Version: {version}"]
    lines += ["Summary: The GPU engines of doppio-caffe"]
    lines += [f"Requires-Dist: {name}" for name in [f"doppio-caffe=={version}", *NVIDIA_WHEELS]]
    (own / "METADATA").write_text("\n".join(lines) + "\n")
    return own


def main(staged: Path, dist: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = shutil.copytree(staged, Path(folder) / "cpu")
        information = root / prepare_metadata_for_build_wheel(str(root))
        copy_licences(bundle(root / "caffe"), information / "licenses")
        isolate(root / "caffe")
        # A wheel of an earlier build would not fit the new one.
        for old in dist.glob("doppio_caffe*.whl"):
            old.unlink()
        if (root / "caffe/lib" / GPU_MODULES[0]).exists():
            pack(split_off_gpu(information, Path(folder) / "gpu"), dist)
        pack(information, dist)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
