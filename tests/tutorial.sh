#!/bin/bash
# Runs the commands of docs/tutorial.md, quantizing.md and models.md on Fashion-MNIST, small, and
# checks the predictions. It needs the hub, and `caffe` on PATH.
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$source/data/fashion_folders.py" clothes others --first=500 --total=700
"$source/data/fashion_scenes.py" scenes other_scenes --scenes 300 30
mkdir photos && find others/bag -type f | sed -n 1,2p | xargs cp -t photos
grep -h '^caffe ' "$source"/docs/{tutorial,quantizing,models}.md | sed -E '
  /init.*clothes/ s/$/ --size=48 --epochs=8/
  /init.*scenes/ s/$/ --size=64 --epochs=25/
  /classify.* others$/ s/$/ --top=1 --format=csv > predictions.csv/
  /classify.*(--draw|int8)/ s/$/ > found/
  /(classify|summary).*resnet50/ s/$/ >> resnet50.txt/
  s/evaluate --model=([a-z0-9]+).*/& > \1.txt/' > commands
[ "$(wc -l < commands)" = 21 ]
bash -e commands 2> log || { tail -n 20 log; exit 1; }
[ -s finetune/metrics.png ]

# A picture's folder names its class. Chance would get a tenth right.
awk -F, 'NR > 1 { right += index($1, "/" $4 "/") > 0 }
         END { print right " of " NR - 1 " right"; exit !(NR == 201 && right >= 120) }' predictions.csv

at_least() { awk -v name="$2" -v least="$3" '$1 == name { print; ok = $2 >= least } END { exit !ok }' "$1"; }
at_least finetune.txt accuracy 0.6
at_least int8.txt accuracy "$(awk '$1 == "accuracy" { print $2 - 0.03 }' finetune.txt)"
[ -s int8.onnx ]
[ -s net.onnx ]
[ -s net.svg ]
[ "$(grep -c "^photos/" resnet50.txt)" = 2 ]
at_least detector.txt mAP50 0.2
at_least segmenter.txt mIoU 0.2
[ "$(find boxes masks -type f | wc -l)" = 60 ]
