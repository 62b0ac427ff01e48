#!/bin/sh
# On Linux without a GPU, install torch's CPU build: the default one brings several gigabytes of CUDA libraries.
pip=$1
torch='torch==2.13.0+cpu'
if [ "$(uname)" != Linux ] || nvidia-smi >/dev/null 2>&1; then
    exit 0
fi
"$pip" install --quiet --no-deps "$torch" 2>/dev/null ||
    "$pip" install --quiet --no-deps --index-url https://download.pytorch.org/whl/cpu "$torch" ||
    echo "The CPU build of torch is not to be had, so the default build will be installed."
