"""The benchmark behind docs/performance.md: python -m scripts.bench [call|scripts|shapes|small|many]... [--rounds N]"""

import argparse
import compileall
import json
import math
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from scripts.bench.timing import measure

HERE = Path(__file__).parent
OPS = ("layernorm", "layernorm_grad", "layernorm_grad_beta", "cumsum", "geglu_grad")
SQUARE = (8, 512, 4096)
FIXED = {"rtol": 1e-2, "atol": 1e-2}
# How many tensors of the case's shape each operator holds.
TENSORS = dict(zip(OPS, (2, 4, 2, 2, 6), strict=True))


class Commands:
    def __init__(self, folder):
        self._folder = Path(folder)

    def opbench(self, op, shape, *arguments, **keys):
        path = self._folder / f"case{len(list(self._folder.iterdir()))}.yaml"
        path.write_text(json.dumps({"op": op, "shape": shape, "dtype": "float16", **keys}))
        return [Path(sys.executable).with_name("opbench"), "run", path, *arguments]

    def script(self, library, op, shape):
        return [sys.executable, HERE / f"{library}_script.py", op, "x".join(map(str, shape))]


def table(headers, rows):
    print()
    for row in (headers, ["---"] * len(headers), *rows):
        print("| " + " | ".join(row) + " |", flush=True)


def against_scripts(commands, rounds):
    rows, ratios = [], []
    for op in OPS:
        named = {library: commands.script(library, op, SQUARE) for library in ("numpy", "torch")}
        costs = measure(
            named | {"fixed": commands.opbench(op, SQUARE, **FIXED), "auto": commands.opbench(op, SQUARE)}, rounds
        )
        numpy, torch, fixed, auto = (cost.seconds for cost in costs.values())
        ratios.append((numpy / fixed, torch / fixed, numpy / auto))
        rows.append([op, *(f"{cost.seconds:.2f}" for cost in costs.values()), *(f"{each:.1f}" for each in ratios[-1])])
    rows.append(["Geometric mean", *[""] * 4, *(f"{geometric_mean(each):.1f}" for each in zip(*ratios, strict=True))])
    seconds = ["NumPy script, s", "PyTorch script, s", "rtol/atol, s", "`auto`, s"]
    table(["Operator", *seconds, "NumPy / rtol/atol", "PyTorch / rtol/atol", "NumPy / `auto`"], rows)


def across_shapes(commands, rounds):
    times, memory = {}, []
    for op in OPS:
        scaled = "x" if op in ("cumsum",) else "dy" if op != "layernorm" else "gamma"
        tiny = {scaled: {"std": 1e-6}} | ({"beta": {"std": 1e-6}} if op == "layernorm" else {})
        variants = {
            "square": (SQUARE, {}),
            "[1048576, 16]": ((1 << 20, 16), {}),
            "[16, 1048576]": ((16, 1 << 20), {}),
            **({"First axis of [4096, 4096]": ((4096, 4096), {"axis": 0})} if op == "cumsum" else {}),
            "Subnormal results": (SQUARE, {"inputs": tiny}),
            "bfloat16": (SQUARE, {"dtype": "bfloat16"}),
            "float32": (SQUARE, {"dtype": "float32"}),
            "[256, 65536]": ((256, 65536), {}),
            "Ten times the elements": ((80, *SQUARE[1:]), {}),
        }
        costs = measure({name: commands.opbench(op, shape, **keys) for name, (shape, keys) in variants.items()}, rounds)
        for name, cost in costs.items():
            times.setdefault(name, {})[op] = f"{cost.seconds / costs['square'].seconds:.1f}"
        beyond = [
            costs[name].megabytes - TENSORS[op] * math.prod(shape) * (4 if name == "float32" else 2) / 1e6
            for name, (shape, _) in variants.items()
            if shape[-1] <= 65536
        ]
        memory.append(f"{max(beyond):.0f}")
    rows = [[name, *(by_op.get(op, "") for op in OPS)] for name, by_op in times.items() if name != "square"]
    table(["Time against [8, 512, 4096] float16", *OPS], [*rows, ["Peak MB beyond the tensors", *memory]])


def one_small_case(commands, rounds):
    shape = (32, 1024)
    named = {"numpy": commands.script("numpy", "layernorm", shape), "opbench": commands.opbench("layernorm", shape)}
    numpy, opbench = (cost.seconds for cost in measure(named, 8 * rounds).values())
    row = ["layernorm [32, 1024]", f"{numpy:.3f}", f"{opbench:.3f}", f"{opbench / numpy:.2f}"]
    table(["One small case", "NumPy script, s", "opbench, s", "Ratio"], [row])


def many_cases(commands, rounds):
    rows = []
    for count in (1_000, 10_000):
        keys = {"seed": list(range(count // len(OPS))), "cases": [{"op": op} for op in OPS]}
        one, two = measure({j: commands.opbench(OPS[0], (8, 256), "-j", j, **keys) for j in "12"}, rounds).values()
        figures = one.seconds, two.seconds, one.seconds / two.seconds
        rows.append([f"{count:,}", *(f"{each:.2f}" for each in figures), f"{max(one.megabytes, two.megabytes):.0f}"])
    table(["Cases of [8, 256]", "`-j 1`, s", "`-j 2`, s", "Speed-up", "Peak MB"], rows)


def one_call(commands, rounds):
    from scripts.bench import assert_close

    table(assert_close.HEADERS, assert_close.rows(rounds))


PARTS = {
    "call": one_call,
    "scripts": against_scripts,
    "shapes": across_shapes,
    "small": one_small_case,
    "many": many_cases,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    # As pip does when it installs a package; the libraries of the scripts are compiled too.
    compileall.compile_dir(HERE.parent.parent / "opbench", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            PARTS[part](Commands(folder), options.rounds)
