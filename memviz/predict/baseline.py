"""The simulation at the recorded size, and how well it agrees with the recording."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memviz.capture.progress import ModelCall
from memviz.capture.recorder import Recording
from memviz.predict.rerun import Outcome
from memviz.predict.script import Loops, Script
from memviz.record.trace import Phase, Trace
from memviz.record.units import format_size

_TOLERANCE = 0.02
_SMALLEST_DISAGREEMENT = 16 * 1024
_RUNAWAY_FACTOR = 4
_SMALLEST_RUNAWAY = 10_000

_CUT_SHORT = "Only the first steps of the loop are predicted. What follows them may peak higher at another size."


class Baseline(NamedTuple):
    script: Script
    """Set to follow as much of the step's loops as it takes."""
    outcome: Outcome
    warnings: tuple[str, ...] = ()


def find_baseline(
    script: Script, recording: Recording | None, rounds: int, run: Callable[[Script], Outcome]
) -> Baseline:
    """`rounds` is how many times the recording ran the step."""
    if recording is None:
        return Baseline(script, run(script))

    def attempt(loops: Loops) -> Baseline:
        tried = replace(script, loops=loops)
        # A loop that waits for a value which is only guessed might never end.
        limit = max(_RUNAWAY_FACTOR * recording.operators, _SMALLEST_RUNAWAY) if recording.is_whole else None
        outcome = run(replace(tried, runaway_operators=limit))
        return Baseline(tried, outcome, _disagreements(outcome, recording, rounds))

    best = attempt(Loops.CUT)
    if not best.outcome.was_cut:
        return best
    piles_up = _piles_up(recording.trace)
    has_more = not _kinds(recording.calls) <= _kinds(best.outcome.calls) or _ends_in_forward(recording)
    if recording.is_whole and (best.warnings or piles_up or has_more):
        for loops in (Loops.WHOLE,) if piles_up else (Loops.SHORTENED, Loops.WHOLE):
            longer = attempt(loops)
            if longer.outcome.traces and not longer.warnings:
                return longer
    return best._replace(warnings=best.warnings or (_CUT_SHORT,)) if piles_up or has_more else best


def _disagreements(outcome: Outcome, recording: Recording, rounds: int) -> tuple[str, ...]:
    if not outcome.traces:
        return ()
    if outcome.optimizers < recording.optimizers:
        return ("On shapes the step skips an optimizer step that it really took, so predictions may be too low.",)
    measured = recording.trace.peak_bytes
    predicted = max(trace.peak_bytes for trace in outcome.traces[:rounds])
    if abs(predicted - measured) <= max(_TOLERANCE * measured, _SMALLEST_DISAGREEMENT):
        return ()
    return (
        f"At the recorded size memviz predicts {format_size(predicted)} where it measured {format_size(measured)} "
        f"({predicted / measured - 1:+.0%}), so its other predictions may be as far off.",
    )


def _kinds(calls: Sequence[ModelCall]) -> set[tuple[str, bool]]:
    return {(call.layer, call.trains) for call in calls}


def _ends_in_forward(recording: Recording) -> bool:
    """Whether a model runs after the last backward pass, as in an evaluation without `no_grad`."""
    return bool(recording.calls) and recording.calls[-1].backward_passes == recording.backward_passes


def _piles_up(trace: Trace) -> bool:
    """Whether the later steps of a loop start backward with more tensors alive than the early ones."""
    starts = np.flatnonzero(np.diff((trace.phase_at == Phase.BACKWARD).astype(int)) == 1)[1:]
    if len(starts) < 2:
        return False
    every = trace.allocations
    is_large = every.size >= _SMALLEST_DISAGREEMENT // 16
    alive = np.searchsorted(np.sort(every.born[is_large]), starts, "right")
    alive -= np.searchsorted(np.sort(every.died[is_large]), starts, "right")
    early, late = np.array_split(alive, 2)
    return bool(late.max() > early.max())
