"""What one simulation of a step found."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from memviz.capture.progress import ModelCall
from memviz.devices.occupancy import Requests, occupy
from memviz.devices.target import Target
from memviz.errors import summarize
from memviz.levers.applied import Applied
from memviz.predict.knobs import Source
from memviz.record.trace import Column, Shape, Trace


class Failure(NamedTuple):
    error: BaseException
    """Without its traceback's variables, which would keep the copy alive."""
    layer: str | None
    line: int | None

    def forget_frames(self) -> None:
        """A traceback leads to the frames of whoever asked, and would keep their variables alive."""
        self.error.__traceback__ = self.error.__context__ = self.error.__cause__ = None

    def __str__(self) -> str:
        where = f"in {self.layer}" if self.layer else f"at line {self.line}" if self.line else ""
        return f"{where} ({summarize(self.error)})".strip()


@dataclass
class Outcome:
    traces: list[Trace] = field(default_factory=list)
    """One for each round that finished."""
    failure: Failure | None = None
    calls: tuple[ModelCall, ...] = ()
    sequence_batch: int | None = None
    sources: tuple[Source, ...] = ()
    shapes: dict[str, Shape] = field(default_factory=dict)
    """Of the tensors that the cell assigns to variables."""
    was_cut: bool = False
    operators: int = 0
    loader_sizes: tuple[tuple[int, int], ...] = ()
    """The number and batch size of each pass over a loader that can make batches of another size."""
    backward_passes: int = 0
    optimizers: int = 0
    """How many took a step."""
    module_paths: frozenset[str] = frozenset()
    applied: Applied | None = None
    requests: Requests | None = None
    """Of a simulation for a GPU."""
    positions: list[Column] = field(default_factory=list)
    """Where each trace's allocations are among the requests."""

    def traces_on(self, target: Target) -> list[Trace]:
        """Return the traces with the sizes that the target's allocator would count."""
        if self.requests is None:
            return self.traces
        sizes, use = occupy(self.requests, target)
        return [
            replace(trace, allocations=replace(trace.allocations, size=sizes[positions]), device=target.name, gpu=use)
            for trace, positions in zip(self.traces, self.positions, strict=True)
        ]
