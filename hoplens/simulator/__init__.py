"""A seeded simulator of a small inference cluster.

It writes what real sources write, packets and tool output, and shares no logic with the code that reads them.
"""

from hoplens.simulator.faults import FAULT_KINDS, Fault
from hoplens.simulator.output import Simulation, simulate
from hoplens.simulator.scenario import Scenario

__all__ = ["FAULT_KINDS", "Fault", "Scenario", "Simulation", "simulate"]
