#!/bin/sh
# Runs the GPU tests, then the attention benchmark, in ten minutes at most.
# Arguments go to the benchmark: benchmarks/gpu.sh --only 'causal|gist'
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
deadline=$(($(date +%s) + 595))

in_time() {
    left=$((deadline - $(date +%s)))
    timeout "$((left > 0 ? left : 1))" "$@" || {
        status=$?
        [ "$status" -ne 124 ] || echo "Stopped unfinished at the limit of ten minutes." >&2
        exit "$status"
    }
}

"$python" -c "
import sys, torch
if not torch.cuda.is_available():
    sys.exit('This needs a CUDA device.')
print(torch.cuda.get_device_name(), 'with torch', torch.__version__)
"
# Most of the tests' time goes to compiling kernels, which several processes can share.
in_time "$python" -m pytest -q -m gpu -n 4
in_time "$python" -m benchmarks attention --device cuda --seconds 0.5 "$@"
