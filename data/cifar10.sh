#!/bin/sh
# Makes data/cifar10/cifar10_{train,test}_lmdb and mean.binaryproto from the folder of binary
# batches that is given, or downloads them. TOOLS names the folder of the programs.
set -eu
data=$(dirname "$0")
tools=${TOOLS:-$data/../build/tools}
out=$data/cifar10
mkdir -p "$out"
if [ ! -d "$out/cifar10_train_lmdb" ]; then
  if [ $# = 0 ]; then
    "$data/download.sh" https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz "$out"
    tar -xzf "$out/cifar-10-binary.tar.gz" -C "$out"
  fi
  "$tools/convert_cifar_data" "${1:-$out/cifar-10-batches-bin}" "$out" lmdb
fi
"$tools/compute_image_mean" "$out/cifar10_train_lmdb" "$out/mean.binaryproto"
