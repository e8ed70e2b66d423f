#!/usr/bin/env bash
# The committed goldens and the generator's pinned hashes must hold on the oldest and the newest
# supported NumPy, each with and without SIMD dispatch. NumPy 1.26 needs Python 3.11 or 3.12.
set -euo pipefail

cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/venv"
python=$scratch/venv/bin/python

# The optional instruction sets that NumPy is using on this CPU.
dispatched() {
    "$python" -c '
from importlib import import_module
import numpy
core = import_module("numpy.core._multiarray_umath" if numpy.__version__ < "2" else "numpy._core._multiarray_umath")
print(" ".join(name for name in core.__cpu_dispatch__ if core.__cpu_features__[name]))'
}

check() {
    echo "NumPy $("$python" -c 'import numpy; print(numpy.__version__)'), dispatching to: $(dispatched)"
    "$python" -m opbench golden check cases/ --tag golden | sed '/^ok /d'
    "$python" -m pytest -q -p no:cacheprovider tests/arrays/test_generate.py -k pinned
}

for numpy in 'numpy==1.26.0' numpy; do
    "$python" -m pip install --quiet --disable-pip-version-check --upgrade "$numpy" . pytest hypothesis
    check
    (
        NPY_DISABLE_CPU_FEATURES=$(dispatched)
        export NPY_DISABLE_CPU_FEATURES
        if [ -n "$(dispatched)" ]; then
            echo "NumPy did not switch off $(dispatched)" >&2
            exit 1
        fi
        check
    )
done
