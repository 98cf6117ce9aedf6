#!/usr/bin/env bash
# From nothing to the score of the paper's single-head model. Repeating it skips what is done.
# Usage: cluster/reproduce-paper.sh STORAGE [flags of `yoloformer train`]
# STORAGE is a URI such as s3://bucket/yoloformer, or a folder that every node mounts.
set -euo pipefail

storage=${1:?Give a URI or a shared folder}
storage=${storage%/}
shift

python -m yoloformer download voc --out "$storage/sources/voc"
python -m yoloformer download coco --out "$storage/sources/coco"
python -m yoloformer prepare "$storage/sources/voc" --train-only "$storage/sources/coco" --classes voc \
  --out "$storage/datasets/voc-coco"
python -m yoloformer train "$storage/datasets/voc-coco" --recipe paper --out "$storage/runs/paper" "$@"
python -m yoloformer eval "$storage/datasets/voc-coco" --model "$storage/runs/paper" --out "$storage/runs/paper/eval"
