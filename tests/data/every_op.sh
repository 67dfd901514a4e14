#!/bin/bash
# Trains and tests every_op.prototxt for a few steps in a temporary folder:
#
#   UNDER="compute-sanitizer --error-exitcode 1" tests/data/every_op.sh build/tools --gpu=0
set -euo pipefail
tools=$(realpath "$1")
net=$(realpath "$(dirname "$0")/every_op.prototxt")
shift
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

# Ten 28x28 images in MNIST's format, whose pixels are the text of numbers.
printf '\0\0\10\3\0\0\0\12\0\0\0\34\0\0\0\34%.7840s' "$(seq -s ' ' 1 7 20000)" > images
printf '\0\0\10\1\0\0\0\12\0\1\2\3\4\5\6\7\10\11' > labels
"$tools/convert_mnist_data" images labels every_op_lmdb

cat > solver.prototxt <<END
net: "$net" max_iter: 5 display: 1 test_iter: 3 test_interval: 5 random_seed: 1
base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 clip_gradients: 10 snapshot_after_train: false
END
${UNDER:-} "$tools/caffe" train --solver=solver.prototxt "$@"
