#!/bin/bash
# make.sh FOLDER: builds the manylinux wheels in FOLDER, and puts them in dist/.
# CPU_ONLY=1 leaves out the one with the GPU engines, which is for the GPUs in CUDA_ARCH.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
mkdir -p "$1"
folder=$(realpath "$1")
env=$folder/env
conda=$(type -P micromamba mamba conda | head -n 1) || [ "$conda" ] ||
  { echo "The wheels' compiler and libraries are conda-forge's: install micromamba or conda" >&2; exit 1; }

if ! cmp -s "$here/environment.yml" "$env/environment.yml"; then
  echo "Installing a compiler and libraries in $env"
  rm -rf "$env" "$folder/build"
  "$conda" env create --yes --prefix "$env" --file "$here/environment.yml"
  cp "$here/environment.yml" "$env"
fi
export PATH=$env/bin:$PATH PKG_CONFIG_LIBDIR=$env/lib/pkgconfig PIP_ROOT_USER_ACTION=ignore \
  CC=$env/bin/x86_64-conda-linux-gnu-gcc CXX=$env/bin/x86_64-conda-linux-gnu-g++ PYTHONNOUSERSITE=1
unset PKG_CONFIG_PATH PYTHONPATH CMAKE_PREFIX_PATH CUDAHOSTCXX {C,CXX,CPP}FLAGS
export LDFLAGS=-Wl,-rpath-link,$env/lib  # For the libraries of libraries.
pip install --quiet "nanobind>=3,<4" scikit-build-core auditwheel wheel
packages=$env/lib/python3.12/site-packages

gpu=(-DCPU_ONLY=1 -DUSE_CUDNN=0)
if [[ ! ${CPU_ONLY:-0} =~ ^(0|OFF|off|NO|no|FALSE|false)$ ]]; then
  echo "Leaving out the wheel with the GPU engines, which \`make wheel CPU_ONLY=0\` builds"
else
  # The wheel asks for these versions of the three libraries, or later ones.
  pip install --quiet nvidia-{cuda-nvcc,nvvm,cuda-crt,cuda-runtime,cuda-cccl}==13.0.* \
    nvidia-cublas==13.1.0.3 nvidia-cudnn-cu13==9.19.0.56 nvidia-nccl-cu13==2.28.9
  gpu=(-DCPU_ONLY=0 -DUSE_{CUDNN,NCCL}=1 -D{CUDA_DIR,CUDNN_ROOT}="$packages"
    -DCUDA_ARCH="${CUDA_ARCH:-75 80+PTX 90}")
fi

# One wheel holds an extension for each of these. That of 3.12 also serves every later Python.
rm -rf "$folder/staged"
for version in 3.12 3.11 3.10; do
  python=$folder/python-$version
  [ -x "$python/bin/python" ] || "$conda" create --yes --prefix "$python" \
    --override-channels --channel conda-forge python=$version
  PYTHONPATH=$packages cmake -S "$here/../.." -B "$folder/build" -G Ninja -U '*Python*' -U 'NB_*' \
    -DSKBUILD=1 -DSKBUILD_SABI_COMPONENT=Development.SABIModule -DCMAKE_PREFIX_PATH="$env" \
    -DPython_EXECUTABLE="$python/bin/python" -DUSE_{PYTHON,LMDB,LEVELDB,HDF5}=1 \
    -DUSE_{OPENCV,MPI}=0 "${gpu[@]}"
  cmake --build "$folder/build" --parallel "${JOBS:-$(nproc)}" --target programs
  cmake --install "$folder/build" --prefix "$folder/staged/caffe" --strip > /dev/null
done
cd "$here/../.."
python "$here/pack.py" "$folder/staged" dist
