#!/bin/sh
# Makes data/mnist/{train,test}_lmdb from the folder of IDX files that is given, or downloads them.
set -eu
data=$(dirname "$0")
if [ $# = 0 ]; then
  for name in train-images-idx3 train-labels-idx1 t10k-images-idx3 t10k-labels-idx1; do
    "$data/download.sh" "https://ossci-datasets.s3.amazonaws.com/mnist/$name-ubyte.gz" "$data/mnist"
  done
fi
exec "$data/idx.sh" "${1:-$data/mnist}" "$data/mnist"
