#!/bin/sh
# idx.sh IN OUT: makes OUT/{train,test}_lmdb, unless they exist, from the four gzipped IDX files in
# the folder IN. TOOLS names the folder of the programs.
set -eu
convert=${TOOLS:-$(dirname "$0")/../build/tools}/convert_mnist_data
mkdir -p "$2"
[ -d "$2/train_lmdb" ] ||
  "$convert" "$1/train-images-idx3-ubyte.gz" "$1/train-labels-idx1-ubyte.gz" "$2/train_lmdb"
[ -d "$2/test_lmdb" ] ||
  "$convert" "$1/t10k-images-idx3-ubyte.gz" "$1/t10k-labels-idx1-ubyte.gz" "$2/test_lmdb"
