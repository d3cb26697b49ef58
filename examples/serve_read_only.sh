#!/bin/sh
# Warm a cache, as an image's build step would, then serve from a read-only copy with no source.
# Usage: serve_read_only.sh MODEL.onnx FOLDER
set -eu
model=$1 folder=$2

buildcache save "$model" --key service --cache-dir "$folder/warm"

cp -R "$folder/warm" "$folder/image"
chmod -R a-w "$folder/image"

buildcache load service --cache-dir "$folder/image" --read-only --json
