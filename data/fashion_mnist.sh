#!/bin/sh
# Makes data/fashion_mnist/{train,test}_lmdb from Debian's package dataset-fashion-mnist, or from
# the folder of IDX files that is given.
exec "$(dirname "$0")/idx.sh" "${1:-/usr/share/datasets/fashion-mnist}" "$(dirname "$0")/fashion_mnist"
