#!/bin/bash
# arm.sh FOLDER: cross-compiles for aarch64 in FOLDER, against Debian's arm64 packages unpacked
# there, and runs the tests under qemu.
set -euo pipefail
source tests/platforms/apt.sh
mkdir -p "$1/root"
root=$(realpath "$1/root")
packages=(libstdc++-12-dev libprotobuf-dev libopenblas-dev libhwy-dev libgoogle-glog-dev
  libgflags-dev zlib1g-dev libjpeg-dev libgmock-dev liblmdb-dev libleveldb-dev libhdf5-dev
  libpng-dev libopencv-imgcodecs-dev)

if [ "$(cat "$root/packages" 2>/dev/null)" != "${packages[*]}" ]; then
  echo "Unpacking Debian's arm64 packages in $root"
  private_apt "$root/apt" deb arm64 update
  private_apt "$root/apt" deb arm64 install --download-only --no-install-recommends "${packages[@]}"
  for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  find "$root" -lname '/*' | while read -r link; do ln -sfn "$root$(readlink "$link")" "$link"; done
  echo "${packages[*]}" > "$root/packages"
fi

unset CAFFE_1_0
make test BUILD_DIR="$1/build" CPU_ONLY=1 USE_CUDNN=0 USE_MPI=0 USE_PYTHON=0 INSTALL_PACKAGES=0 \
  CMAKE_OPTIONS="--toolchain cmake/aarch64.cmake -DCMAKE_SYSROOT=$root ${CMAKE_OPTIONS:-}"
