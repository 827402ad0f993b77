"""What every simulation of one step shares."""

from collections.abc import Hashable
from dataclasses import dataclass

from memviz.isolation.capsule import Capsule
from memviz.predict.loops import Loops
from memviz.predict.scratch import Scratch
from memviz.predict.step import Program


@dataclass(frozen=True)
class Script:
    program: Program
    capsule: Capsule
    optimizers: int
    used: frozenset[Hashable] = frozenset()
    """The holders that the real run used."""
    scratch: Scratch | None = None
    is_compiled: bool = False
    loops: Loops = Loops.CUT
    runaway_operators: int | None = None
    """How many operators in one round show that it has parted from the real run."""
