#!/bin/bash
# Trains LeNet on Fashion-MNIST, and prints its accuracy on the test set.
# Run it from the top folder. Arguments go to `caffe train`; TOOLS names the folder of the programs.
set -euo pipefail
export TOOLS=${TOOLS:-build/tools}
data/fashion_mnist.sh

summary=$("$TOOLS/caffe" train --solver=models/lenet/solver.prototxt "$@")
awk '{ print } /test: accuracy/ { printf "Test accuracy: %.2f%%\n", 100 * $5 }' <<< "$summary"
