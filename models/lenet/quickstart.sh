#!/bin/bash
# Trains LeNet on Fashion-MNIST, on the GPU if there is one, and prints its accuracy on the test set.
# Run it from the top folder. Arguments go to `caffe train`; TOOLS names the folder of the programs.
set -euo pipefail
export TOOLS=${TOOLS:-build/tools}
data/fashion_mnist.sh

gpu=()
if "$TOOLS/caffe" device_query --gpu=0 >/dev/null 2>&1; then gpu=(--gpu=0); fi
log=models/lenet/train.log
"$TOOLS/caffe" train --solver=models/lenet/solver.prototxt "${gpu[@]}" "$@" 2>&1 | tee $log

awk '/Snapshotting to/ { weights = $NF } /Test net output .* accuracy = / { accuracy = $NF }
     END { printf "\nWeights: %s\nTest accuracy: %.2f%%\n", weights, 100 * accuracy }' $log
