"""The simulated tiled machine as a backend."""

from opbench.backends.base import Backend, Execution
from opbench.cases.case import Case
from opbench.formula.operator import Problem
from opbench.sim.faults import simulate_fault
from opbench.sim.simulator import simulate


class SimBackend(Backend):
    def run(self, case: Case, problem: Problem) -> Execution:
        fault = case.sim.fault
        simulation = simulate_fault(fault, problem, case.machine) if fault else simulate(problem, case.machine)
        return Execution({name: simulation.outputs[name] for name in case.tolerances}, simulation.plan)
