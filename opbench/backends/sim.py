"""The built-in kernels on the simulated machine, as a backend."""

from opbench.backends.base import Backend, Execution, untested_layouts
from opbench.cases.case import Case
from opbench.formula.operator import Problem
from opbench.sim.faults import simulate_fault
from opbench.sim.simulator import simulate


class SimBackend(Backend):
    def run(self, case: Case, problem: Problem) -> Execution:
        fault = case.sim.fault
        simulation = simulate_fault(fault, problem, case.machine) if fault else simulate(problem, case.machine)
        plan = "; ".join([simulation.plan, *untested_layouts(case, "the simulator does not model strides")])
        return Execution({name: simulation.outputs[name] for name in case.tolerances}, plan)
