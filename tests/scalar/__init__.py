"""The five vendor kernels, one scalar at a time: a bit-exact oracle for the simulator.

Nothing here imports opbench, tiles or vectorises, so a mistake in the simulator cannot repeat itself here.
Inputs must already be representable in `dtype`. Each operator returns its stored outputs by name, as float32
arrays. The sign of a zero is part of the result; the sign and payload of a NaN are not.
"""

from .cumsum import cumsum
from .geglu_grad import geglu_grad
from .layernorm import layernorm
from .layernorm_grad import layernorm_grad
from .layernorm_grad_beta import layernorm_grad_beta
from .rounding import round_to

__all__ = ["cumsum", "geglu_grad", "layernorm", "layernorm_grad", "layernorm_grad_beta", "round_to"]
