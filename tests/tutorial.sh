#!/bin/bash
# Runs the commands of docs/tutorial.md on Fashion-MNIST, small, and checks the predictions.
# It needs the hub, and `caffe` on PATH.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$source/data/fashion_folders.py" clothes others --first=500 --total=700
sed -n '/^caffe /{s/^caffe init.*/& --size=48 --epochs=4/; s/^caffe classify.*/& --top=1 --format=csv > predictions.csv/; p}' \
  "$source/docs/tutorial.md" > commands
[ "$(wc -l < commands)" = 4 ]
bash -e commands 2> log || { tail -n 20 log; exit 1; }
[ -s finetune/metrics.png ]

# A picture's folder names its class. Chance would get a tenth right.
awk -F, 'NR > 1 { right += index($1, "/" $4 "/") > 0 }
         END { print right " of " NR - 1 " right"; exit !(NR == 201 && right >= 120) }' predictions.csv
