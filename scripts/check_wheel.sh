#!/usr/bin/env bash
# Install opbench outside the checkout, and do what a new user does first.
# Usage: scripts/check_wheel.sh [wheel|git|editable]...   (default: wheel; git takes the last commit)
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

for source in "${@:-wheel}"; do
    work=$scratch/$source
    "${PYTHON:-python3}" -m venv "$work/venv"
    pip=("$work/venv/bin/python" -m pip --quiet --disable-pip-version-check)
    case $source in
        wheel)
            "${pip[@]}" wheel --no-deps --wheel-dir "$work/dist" "$root"
            "${pip[@]}" install "$work"/dist/opbench-*.whl
            ;;
        git) "${pip[@]}" install "git+file://$root" ;;
        editable) "${pip[@]}" install --editable "$root" ;;
        *) echo "unknown source $source; choose from wheel, git, editable" >&2; exit 2 ;;
    esac
    mkdir "$work/project"
    (
        cd "$work/project"
        PATH=$work/venv/bin:$PATH
        opbench init > /dev/null
        opbench run cases/ -q
        opbench run cases/ --tag core --backend my_kernels.py -q --html report.html
        opbench schema | python -m json.tool > /dev/null
        opbench golden check cases/ --tag golden --dir "$root/golden" | sed '/^ok /d'
    )
    echo "The $source install works."
done
