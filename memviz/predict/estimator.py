"""Answering what-ifs about one step, checked against its recording."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from memviz.capture.recorder import Recording
from memviz.errors import MemvizError, SizeRejectedError, TooLargeError
from memviz.predict.anchor import find_anchor
from memviz.predict.axes import NOUNS, Axis, AxisFinder
from memviz.predict.baseline import Baseline, find_baseline
from memviz.predict.knobs import Kind, Knob, Setting
from memviz.predict.rerun import Outcome, rerun
from memviz.predict.script import Script
from memviz.record.trace import Trace

LARGEST_SIZE = 2**24
_STEADY_ROUNDS = 2
_MOST_REMEMBERED = 16

_PREDICTED_NOTE = "Predicted by running the step on shapes, with the CPU's choice of kernels."
_STEADY_NOTE = "This is the steady state of a loop around the step: the higher of two rounds."
_SCALED_SCRATCH_NOTE = "Scratch space inside kernels is scaled from the measured run."
_NO_SCRATCH_NOTE = "Scratch space inside kernels is not included."


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Recording and simulating both patch PyTorch for the whole process, so only one may run."""
    if not _one_at_a_time.acquire(blocking=False):
        raise MemvizError(
            "memviz is already profiling a step. Profiles and what-ifs cannot be nested: finish that one first."
        )
    try:
        yield
    finally:
        _one_at_a_time.release()


_one_at_a_time = threading.Lock()


class Estimator:
    def __init__(
        self,
        script: Script,
        integers: Sequence[Knob],
        given: Mapping[str, int | str],
        recording: Recording | None,
        rounds: int | None,
    ) -> None:
        """`given` has the size of each axis that is an argument of the step, or the name of one that is not."""
        self._script, self._integers, self._given = script, integers, given
        self._recording = recording
        self._exact_rounds = rounds if recording is None else None
        self._recorded_rounds = rounds or 1
        self._axes: dict[str, Axis | str] = {}
        self._answers: dict[tuple[tuple[str, int], ...], Trace] = {}

    def axis(self, name: str) -> Axis:
        if name not in self._axes:
            self._axes[name] = self._find_axis(name)
        axis = self._axes[name]
        if isinstance(axis, str):
            raise MemvizError(axis)
        return axis

    def size(self, name: str) -> int | None:
        try:
            return self.axis(name).size
        except MemvizError:
            return None

    def predict(self, sizes: Mapping[str, int]) -> Trace:
        baseline = self._checked_baseline()
        moved = {name: size for name, size in sorted(sizes.items()) if size != self.axis(name).size}
        key = tuple(moved.items())
        if key not in self._answers:
            if len(self._answers) >= _MOST_REMEMBERED:
                del self._answers[next(iter(self._answers))]
            self._answers[key] = self._label(self._run_at(moved) if moved else baseline, moved)
        return self._answers[key]

    def raise_own_error(self) -> None:
        """Raise what the step raised at its own sizes, which for a dry run is the user's to see."""
        __tracebackhide__ = True
        outcome = self._baseline.outcome
        if outcome.failure and not outcome.traces:
            outcome.failure.error.add_note("This was a dry run: values are guessed, and files are not written.")
            raise outcome.failure.error

    def _find_axis(self, name: str) -> Axis | str:
        given = self._given.get(name)
        if isinstance(given, int):
            return Axis(name, given, (Knob((Kind.KEYWORD, name), name, given),))
        baseline, script = self._checked_baseline(), self._baseline.script
        finder = AxisFinder(baseline, self._integers, lambda setting: self._rerun(script, setting, 1))
        other = "seq" if name == "batch" else "batch"
        # Batch is found first, unless only the length was named.
        goes_second = (name == "seq") != (isinstance(self._given.get("seq"), str) and "batch" not in self._given)
        known = self.axis(other) if goes_second and self.size(other) else None
        try:
            return finder.find(name, given, known)
        except MemvizError as error:
            return str(error)

    def _rerun(self, script: Script, setting: Setting, rounds: int | None = None) -> Outcome:
        with exclusively():
            rounds = rounds or self._exact_rounds or _STEADY_ROUNDS
            return rerun(script, setting, rounds, exactly=self._exact_rounds is not None)

    @cached_property
    def _baseline(self) -> Baseline:
        baseline = find_baseline(
            self._script, self._recording, self._recorded_rounds, lambda script: self._rerun(script, Setting())
        )
        if self._script.scratch:
            self._script.scratch.end_calibration()
        return baseline

    def _checked_baseline(self) -> Outcome:
        outcome = self._baseline.outcome
        if outcome.failure and not outcome.traces:
            if isinstance(outcome.failure.error, MemvizError):
                raise MemvizError(str(outcome.failure.error))
            cure = "Profile each size for real." if outcome.failure.layer else "Move that part to another cell."
            raise MemvizError(
                f"There are no what-ifs, because on shapes alone the step fails {outcome.failure}. {cure}"
            )
        return outcome

    def _run_at(self, sizes: Mapping[str, int]) -> Outcome:
        asked = " and ".join(f"{NOUNS[name]} {size:,}" for name, size in sizes.items())
        if max(sizes.values()) > LARGEST_SIZE:
            raise TooLargeError(f"memviz cannot simulate {asked}. Ask about a size up to {LARGEST_SIZE:,}.")
        turns = (turn for name, size in sizes.items() for turn in self.axis(name).turns(size))
        outcome = self._rerun(self._baseline.script, Setting(turns))
        failure = outcome.failure
        if failure and isinstance(failure.error, TooLargeError):
            raise TooLargeError(str(failure.error))
        if failure and not outcome.traces:
            raise SizeRejectedError(f"The step cannot take {asked}: it fails {failure}. Ask about a size that it can.")
        self._check_model_input(outcome, sizes, asked)
        return outcome

    def _check_model_input(self, outcome: Outcome, sizes: Mapping[str, int], asked: str) -> None:
        """Refuse to answer when the step crops or pads its way back to another size."""
        before, after = find_anchor(self._baseline.outcome.calls), find_anchor(outcome.calls)
        dims = [self.axis(name).dim for name in sizes]
        for name, size in sizes.items():
            axis = self.axis(name)
            if before is None or axis.dim is None or dims.count(axis.dim) > 1:
                continue
            if after is None or len(after.shape) != len(before.shape):
                raise SizeRejectedError(
                    f"At {asked} the step no longer calls {before.layer}. Ask about a smaller size."
                )
            if after.extent(axis.dim) != axis.expected_extent(before, size):
                raise SizeRejectedError(
                    f"The step cannot take {asked}: {after.layer} still gets an input of shape {after.shape}. "
                    "Change the code that limits it."
                )

    def _ignored_arguments(self, outcome: Outcome, moved: Mapping[str, int]) -> Iterator[str]:
        """A step's own argument is trusted, but a slice of data that runs out stops following it."""
        before, after = find_anchor(self._baseline.outcome.calls), find_anchor(outcome.calls)
        for name, size in moved.items():
            recorded = self._given.get(name)
            if before and after and recorded != 1 and recorded in before.shape and size not in after.shape:
                yield f"With {name}={size} the step gives {after.layer} an input of shape {after.shape}."

    def _label(self, outcome: Outcome, moved: Mapping[str, int]) -> Trace:
        trace = max(reversed(outcome.traces), key=lambda each: each.peak_bytes)
        notes = [_PREDICTED_NOTE, _SCALED_SCRATCH_NOTE if self._script.scratch else _NO_SCRATCH_NOTE]
        if self._exact_rounds is None:
            notes.append(_STEADY_NOTE)
        notes += [f"The {NOUNS[name]} moves {', '.join(self.axis(name).moves)}." for name in moved]
        warnings = [*trace.warnings, *(text for name in moved for text in self.axis(name).warnings)]
        warnings += [*self._baseline.warnings, *self._ignored_arguments(outcome, moved)]
        if outcome.failure:
            warnings.append(
                f"The step cannot run twice in a row: it fails {outcome.failure}. "
                "This is its first round, and a loop around it may peak higher."
            )
        return replace(trace, notes=(*notes, *trace.notes), warnings=tuple(warnings))
