"""What every simulation of one step shares."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from memviz.isolation.capsule import Capsule
from memviz.predict.scratch import Scratch
from memviz.predict.step import Program


class Loops(Enum):
    """What to do once a training loop has begun to repeat itself."""

    CUT = auto()
    """End the step."""
    SHORTENED = auto()
    """End the pass over the loader, and go on to what follows it."""
    WHOLE = auto()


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
