"""What a profile has to say beyond its figures."""

from dataclasses import dataclass

from memviz.record.trace import Category, Trace
from memviz.record.units import format_size

_NOTICEABLE_RISE = 0.02


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    layer: str | None
    bytes: int


def next_step_higher(measured: Trace, steady: Trace) -> list[Finding]:
    rise = steady.peak_bytes - measured.peak_bytes
    if rise <= _NOTICEABLE_RISE * measured.peak_bytes or steady.warnings:
        return []
    state = [int(trace.live[0, Category.OPTIMIZER]) for trace in (measured, steady)]
    cause = "the optimizer's state exists" if state[1] > state[0] else "this one's tensors are still alive"
    message = (
        f"The next step is predicted to peak at {format_size(steady.peak_bytes)}, {format_size(rise)} higher, "
        f"because {cause} from its start. Plan for that figure."
    )
    return [Finding("next-step-higher", message, None, rise)]
