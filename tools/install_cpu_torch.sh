#!/bin/sh
# Installs torch's CPU build in the environment $1, if there is no NVIDIA GPU and a configured
# index has that build. The default build for Linux includes 4 GB of CUDA libraries.
set -eu

if nvidia-smi >/dev/null 2>&1; then
    exit 0
fi
requirements=$(sed -nE 's/^(torch(vision)?==[0-9.]+).*/\1+cpu/p' constraints.txt)
sh tools/uv.sh pip install --quiet --python "$1" --constraints constraints.txt $requirements \
    2>/dev/null || echo "The package index has no CPU build of torch. Installing its default build."
