"""Users' own operators: the decorator, and finding decorated formulas in a Python file."""

import hashlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from opbench.errors import OpbenchError
from opbench.formula.operator import Attribute, Operator, Tensor, partition_by_rows
from opbench.formula.partition import Partition

Formula = TypeVar("Formula", bound=Callable[..., Any])
_MARK = "__opbench_operator__"
_PATTERN = re.compile(r"\s*(\.\.\.(\s+|$))?(([A-Za-z_]\w*|[1-9]\d*)(\s+|$))*", re.ASCII)
_RESERVED = (
    "op", "name", "shape", "dtype", "seed", "inputs", "outputs", "rtol", "atol", "mismatch_ratio", "tolerance",
    "precision", "sim", "sizes", "may_overwrite", "tags", "skip", "xfail", "cases",
)  # fmt: skip


def operator(
    *, inputs: Mapping[str, str], outputs: Mapping[str, str], rowwise: bool = False
) -> Callable[[Formula], Formula]:
    """Make a NumPy formula an operator, named after the function, which stays callable.

    `inputs` and `outputs` map names to axis patterns such as "... n". Keyword-only parameters are the
    attributes. With `rowwise`, the formula is evaluated in blocks of the "..." axes.
    """

    def decorate(formula: Formula) -> Formula:
        described = _describe(formula, dict(inputs), dict(outputs), rowwise)
        setattr(formula, _MARK, described)
        # Kept in the module too, since a kernel of the same name may follow and take the name over.
        formula.__globals__.setdefault(_MARK, {})[described.name] = described
        return formula

    return decorate


def operator_of(formula: object) -> Operator | None:
    found = getattr(formula, _MARK, None) if inspect.isfunction(formula) else None
    return found if isinstance(found, Operator) else None


def _describe(formula: Callable[..., Any], inputs: dict[str, str], outputs: dict[str, str], rowwise: bool) -> Operator:
    name = formula.__name__
    parameters = inspect.signature(formula).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    problems = _tensor_problems(inputs, outputs, rowwise)
    if not name.isidentifier():
        problems.append("the formula must be a named function")
    if sorted(positional) != sorted(inputs):
        problems.append(f"its parameters {positional} must be its inputs {list(inputs)}; attributes go after a *")
    for each in keywords:
        if not isinstance(each.default, bool | int | float | str):
            problems.append(f"the attribute {each.name} needs a default that is a number, a bool or a string")
        if each.name in _RESERVED:
            problems.append(f"the attribute {each.name} has the name of a case key; rename it")
    if problems:
        raise OpbenchError(*(f"operator {name}: {problem}" for problem in problems))

    def in_declared_order(*tensors: Any, **attributes: Any) -> Any:
        return formula(**dict(zip(inputs, tensors, strict=True)), **attributes)

    return Operator(
        name=name,
        summary=(inspect.getdoc(formula) or "").partition("\n")[0],
        formula=in_declared_order,
        inputs=tuple(Tensor(*item) for item in inputs.items()),
        outputs=tuple(Tensor(*item) for item in outputs.items()),
        attributes=tuple(
            Attribute(each.name, each.default, minimum=0.0 if each.name in ("eps", "epsilon") else None)
            for each in keywords
        ),
        partition=partition_by_rows if rowwise else lambda op, shapes, attributes: Partition(shapes, {}, attributes),
        size_names=tuple(
            {word: None for each in (inputs | outputs).values() for word in each.split() if word.isidentifier()}
        ),
        is_builtin=False,
        source=Path(formula.__code__.co_filename),
    )


def _tensor_problems(inputs: dict[str, str], outputs: dict[str, str], rowwise: bool) -> list[str]:
    if not inputs or not outputs:
        return ["it needs at least one input and one output"]
    problems = [f"{name} names both an input and an output" for name in inputs if name in outputs]
    first = next(iter(inputs.values()))
    for name, pattern in (*inputs.items(), *outputs.items()):
        if not str(name).isidentifier():
            problems.append(f"the tensor name {name!r} is not an identifier")
        elif not isinstance(pattern, str) or not _PATTERN.fullmatch(pattern):
            problems.append(f'the pattern of {name}, {pattern!r}, must be axis names or sizes after an optional "..."')
        elif "..." in pattern and "..." not in str(first):
            problems.append(f'{name} has "..." axes, so the first input must have them too')
        elif rowwise and name in outputs and "..." not in pattern:
            problems.append(f'with rowwise=True every output needs the "..." axes, and {name} lacks them')
    return problems


def import_file(path: Path) -> ModuleType:
    """Run a user's Python file once, as `python FILE` would find its neighbours. Its prints go to stderr."""
    resolved = path.resolve()
    source = resolved.read_bytes()
    name = f"{resolved.stem}_{hashlib.sha256(bytes(resolved) + source).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, resolved)
    if spec is None:
        raise OpbenchError(f"{path}: not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(resolved.parent) not in sys.path:
        sys.path.insert(0, str(resolved.parent))
    try:
        with redirect_stdout(sys.stderr):
            # Not from __pycache__, which would run the old code of a file edited twice within a second.
            exec(compile(source, str(resolved), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def operators_in(path: Path) -> dict[str, Operator]:
    """The operators that a file defines or imports."""
    if not path.is_file():
        raise OpbenchError(f"{path}: no such file")
    try:
        module = import_file(path)
    except OpbenchError as error:
        raise OpbenchError(*(f"{path}: {problem}" for problem in error.problems)) from None
    except (Exception, SystemExit) as error:
        raise OpbenchError(f"{path}{line_in(path, error)}: cannot import: {type(error).__name__}: {error}") from None
    named = {op.name: op for op in map(operator_of, list(vars(module).values())) if op is not None}
    return vars(module).get(_MARK, {}) | named


def load_operators(paths: Iterable[Path]) -> dict[str, Operator]:
    return {name: op for path in paths for name, op in operators_in(path).items()}


def line_in(path: Path, error: BaseException) -> str:
    """ ":LINE" of the innermost frame of `error` in that file, or nothing."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
    return f":{lines[-1]}" if lines else ""
