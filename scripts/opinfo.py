"""assert_close on PyTorch's own OpInfo samples: PyTorch's CPU result must pass, and fail with one element spoiled.

python scripts/opinfo.py [--samples N] [--details] [NAME...]     Needs torch and expecttest.
"""

import argparse
import warnings
from collections import Counter
from enum import StrEnum
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import opbench

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LARGEST_SAMPLE = 20_000
# Their results are whatever the memory held, or they need a GPU.
LEFT_OUT = ("empty", "new_empty", "resize", "nn.functional.max_unpool", "jiterator")


class Outcome(StrEnum):
    """Best first."""

    ABSENT = "no sample"
    RIGHT = "right"
    MISSED = "spoiled result passes"
    REJECTED = "PyTorch's result fails"
    UNSUPPORTED = "no verdict"


def floats_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and each.is_floating_point()]


def spoil(tensor):
    """Move the largest finite element by 10% (or by 0.1, if that is more), or an integer by 1. Whether there is one."""
    if not tensor.isfinite().any():
        return False
    index = torch.unravel_index(tensor.double().abs().nan_to_num(-1, -1, -1).argmax(), tensor.shape)
    value = tensor[index].item()
    if tensor.is_floating_point():
        tensor[index] = value - (max(abs(value), 1) / 10) * (1 if value > 0 else -1)
    else:
        tensor[index] = not value if tensor.dtype == torch.bool else value + 1
    return True


def spoiled(op, in_gradient, changed):
    """The operator with one element of its first result, or of its first argument's gradient, spoiled."""

    def copy(tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        if not changed and spoil(tensor):
            changed.append(True)
        return tensor

    def kernel(*args, **kwargs):
        if not in_gradient:
            return tree_map_only(torch.Tensor, copy, op(*args, **kwargs))
        for each in [each for each in floats_in(args) if each.requires_grad][:1]:
            each.register_hook(lambda gradient: gradient if gradient is None else copy(gradient))
        return op(*args, **kwargs)

    return kernel


def judge_sample(op, args, kwargs, grad):
    changed = []
    try:
        opbench.assert_close(op, op, args, kwargs, grad=grad)
    except AssertionError as error:
        return Outcome.REJECTED, str(error)
    except Exception as error:
        return Outcome.UNSUPPORTED, f"{type(error).__name__}: {error}"
    try:
        opbench.assert_close(spoiled(op, grad, changed), op, args, kwargs, grad=grad)
    except AssertionError:
        return Outcome.RIGHT, ""
    return Outcome.MISSED if changed else Outcome.RIGHT, ""


def samples_of(info, dtype, grad, count):
    """Spread over all that OpInfo has, and that give a tensor."""
    torch.manual_seed(0)
    usable = []
    for sample in info.sample_inputs("cpu", dtype, requires_grad=grad):
        args = (sample.input, *sample.args)
        if 0 < sum(each.numel() for each in floats_in((args, sample.kwargs))) <= LARGEST_SAMPLE:
            usable.append((args, sample.kwargs))
    return [
        usable[place]
        for place in sorted({(2 * n + 1) * len(usable) // (2 * count) for n in range(count)} if usable else ())
    ]


def judge_operator(info, grad, count):
    """The worst outcome over the three dtypes, with its dtype and message."""
    offered = info.supported_backward_dtypes("cpu") if grad else info.supported_dtypes("cpu")
    if not set(DTYPES) <= offered or (grad and not info.supports_autograd) or info.name.startswith(LEFT_OUT):
        return Outcome.ABSENT, ""
    worst = Outcome.ABSENT, ""
    for dtype in DTYPES:
        for args, kwargs in samples_of(info, dtype, grad, count):
            if not any(isinstance(each, torch.Tensor) for each in tree_leaves(info.op(*args, **kwargs))):
                continue
            outcome, message = judge_sample(info.op, args, kwargs, grad)
            if list(Outcome).index(outcome) > list(Outcome).index(worst[0]):
                worst = outcome, f"{dtype} {message}"
            if outcome is Outcome.UNSUPPORTED:
                return worst
    return worst


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype")
    parser.add_argument("--details", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if not options.details:
        # Explaining a failure takes far longer than finding it.
        mock.patch("opbench.diagnose.failure.diagnosed", lambda result, *case: result).start()
    # An operator with variants counts once, by its worst.
    worst = {False: {}, True: {}}
    for info in (each for each in op_db if not options.names or each.name in options.names):
        for grad, outcomes in worst.items():
            outcome, message = judge_operator(info, grad, options.samples)
            outcomes[info.name] = max(outcome, outcomes.get(info.name, outcome), key=list(Outcome).index)
            if outcome not in (Outcome.ABSENT, Outcome.RIGHT):
                shown = message if options.details else message.partition("\n")[0]
                print(f"{info.full_name}{' gradient' * grad}: {outcome}: {shown}", flush=True)
            if outcome is Outcome.UNSUPPORTED:
                break
    for grad, outcomes in worst.items():
        counts = Counter(outcomes.values())
        print("gradients:" if grad else "operators:", ", ".join(f"{counts[each]} {each}" for each in list(Outcome)[1:]))


if __name__ == "__main__":
    main()
