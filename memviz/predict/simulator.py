"""Running PyTorch's operators on ghosts, and entering their results in a ledger."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from memviz.capture import internals
from memviz.capture.events import kernel_key
from memviz.capture.internals import OpOverload
from memviz.capture.tensors import storages_of
from memviz.capture.tracker import Tracker
from memviz.devices import cpu
from memviz.errors import MemvizError, TooLargeError
from memviz.predict import shapes, values
from memviz.predict.ghosts import Layout, Memory
from memviz.predict.guards import UNCOPIED_MODEL
from memviz.predict.operators import Arguments, Keywords, Operator, flatten
from memviz.predict.rules import RULES, Call
from memviz.predict.scratch import Scratch
from memviz.record.trace import NO_LAYER, Phase

MOST_OPERATORS = 2_000_000
_MOST_BYTES_ON_ZEROS = 2**30
_SCRATCH_ADDRESS = -1
_CPU = torch.device("cpu")
_MATMULS = ("aten::mm", "aten::bmm")

SourceHook = Callable[[torch.Tensor, FrameType], torch.Tensor]
"""Gets each tensor made from nothing outside a module, not yet counted, and may return another."""

_operators: dict[int, Operator] = {}


class Simulator(internals.DispatchMode):
    """Never writes to a tensor that it did not make."""

    def __init__(self, tracker: Tracker, memory: Memory, scratch: Scratch | None, on_source: SourceHook) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self.operators = 0
        self._limit = MOST_OPERATORS
        self._runaway_at: int | None = None
        self._tracker, self._ledger, self._memory = tracker, tracker.ledger, memory
        self._scratch, self._on_source = scratch, on_source
        self._finds_holders = scratch is None
        self._scratch_names = scratch.kernel_names if scratch else frozenset()
        self._first_node = internals.next_sequence_number()
        self._node: int | None = None
        self._overwrite: tuple[int, int] | None = None
        self._matmul_at: tuple[int, int] | None = None

    def start_round(self, runaway_operators: int | None) -> None:
        self._runaway_at = None if runaway_operators is None else self.operators + runaway_operators
        self._limit = min(self._runaway_at or MOST_OPERATORS, MOST_OPERATORS)
        if self._scratch:
            self._scratch.start_round()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        operator = _operators.get(id(op)) or _operators.setdefault(id(op), Operator(op))
        kwargs = kwargs or {}
        if self._finds_holders and args:
            self._use_holders(args)
        if operator.touches_no_data:
            if operator.written:
                self._refuse_foreign(args[0])
            return operator.call(*args, **kwargs)
        if operator.is_composite:
            with self:
                return internals.run_composite(op, args, kwargs)

        self.operators += 1
        if self.operators > self._limit:
            raise self._too_long()
        frame = sys._getframe(1)
        self._locate(frame)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": _CPU, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
        if operator.is_lift or (operator.is_factory and self._tracker.is_in_plain_code):
            return self._make_source(operator, args, kwargs, frame)

        results = self._run(operator, args, kwargs)
        if operator.name in self._scratch_names or self._scratch is None:
            self._add_scratch(operator, args, results)
        if operator.sums_in_place:
            self._expect_overwrite(args[0], results, frame)
        self._matmul_at = (id(frame), frame.f_lasti) if operator.name in _MATMULS else None
        return results

    def _too_long(self) -> MemvizError:
        if self._limit == self._runaway_at:
            return MemvizError(
                "There are no what-ifs, because on shapes alone the step runs far longer than it really did: "
                "a loop waits for a value that depends on the weights. Give that loop a fixed length."
            )
        return TooLargeError(
            f"The step runs more than {MOST_OPERATORS:,} operators, more than memviz simulates. "
            "Ask about a smaller size, or profile one step of the loop."
        )

    def _locate(self, frame: FrameType) -> None:
        if self._overwrite:
            self._ledger.reuse(*self._overwrite)
            self._overwrite = None
        node = internals.current_autograd_node()
        number = None if node is None else internals.sequence_number_of(node)
        if number != self._node:
            self._node = number
            if number is not None:
                self._tracker.enter_node(number)
        # Autograd numbers an operator's node before the operator gets here.
        self._tracker.locate(frame, self._first_node)
        self._first_node = internals.next_sequence_number()

    def _run(self, operator: Operator, args: Arguments, kwargs: Keywords, counted: bool = True) -> Any:
        operands: list[torch.Tensor] = []
        key = shapes.call_key(operator, args, kwargs, operands)
        if any(operand.layout is not torch.strided or operand.is_nested for operand in operands):
            return self._run_on_zeros(operator, args, kwargs, operands)
        is_known = self._check_operands(operands) or not operator.reads_values
        if is_known and self._is_worth_computing(operator, key, args, kwargs, operands):
            return self._compute(operator, args, kwargs, counted)
        if not operator.written and (rule := RULES.get(operator.name)):
            results = rule(Call(operator, args, kwargs, self._memory, self._note, self._warn), *args)
            if results is not NotImplemented:
                return self._build(results, operands, counted)
        try:
            prediction = shapes.predict(operator, key, args, kwargs)
        except RuntimeError as error:
            # A meta kernel can be stricter than the CPU's, so where that is affordable the CPU's decides.
            is_affordable = not operator.written and _storage_bytes(operands) <= _MOST_BYTES_ON_ZEROS // 16
            if not (is_affordable or operator.is_value_dependent or _lacks_meta_kernel(error)):
                raise
            return self._run_on_zeros(operator, args, kwargs, operands)
        for position, layout in prediction.resized:
            self._refuse_foreign(operands[position])
            operands[position].set_(self._memory.ghost(layout).untyped_storage(), 0, layout.shape, layout.stride)
        if operator.written:
            self._forget_targets(operator, args, kwargs)
        return self._build(prediction.results, operands, counted)

    def _check_operands(self, operands: list[torch.Tensor]) -> bool:
        """Refuse to train the user's own tensors, and return whether every operand's values are known."""
        is_known, unknown, owned = True, self._memory.unknown, self._memory.owned
        for operand in operands:
            address = operand.untyped_storage().data_ptr()
            if address not in owned and operand.requires_grad and (torch.is_grad_enabled() or self._node is not None):
                raise MemvizError(UNCOPIED_MODEL)
            if address in unknown and (address or operand.is_meta):
                is_known = False
        return is_known

    def _is_worth_computing(
        self, operator: Operator, key: Any, args: Arguments, kwargs: Keywords, operands: list[torch.Tensor]
    ) -> bool:
        # Indexing by integers is tagged so too, and can make a whole batch.
        if operator.is_value_dependent and not operator.written and operator.name != "aten::index":
            return True
        try:
            prediction = shapes.predict(operator, key, args, kwargs)
        except RuntimeError:  # The meta kernel needs values, and they are all here.
            return not operator.written
        return (
            (self._node is None or not prediction.most_floats)
            and not prediction.resized
            and values.is_worth_computing(operator, prediction, operands)
            and not any(map(self._memory.is_foreign, operator.targets(args, kwargs)))
        )

    def _compute(self, operator: Operator, args: Arguments, kwargs: Keywords, counted: bool) -> Any:
        if not operator.reads_values:
            kwargs = kwargs | {"device": _CPU}
        results = operator.call(*args, **kwargs)
        for tensor in flatten(results) if not operator.written else ():
            if operator.is_uninitialized:
                tensor.zero_()
            self._memory.adopt(tensor, counted=counted)
        return results

    def _run_on_zeros(self, operator: Operator, args: Arguments, kwargs: Keywords, operands: Any) -> Any:
        """Run the real kernel, for which ghosts read as zeros, to learn the shapes of its results."""
        if operator.written:
            self._forget_targets(operator, args, kwargs)
            targets = list(operator.targets(args, kwargs))
            returned = len(internals.schema_of(operator.op).returns)
            return None if not returned else targets[0] if returned == 1 else tuple(targets[:returned])
        if operator.name == "aten::clone" and self._node is not None and self._node >= sys.maxsize:
            return args[0].detach()  # Unwatched, autograd takes over a sparse gradient without a copy.
        if _storage_bytes(operands) > _MOST_BYTES_ON_ZEROS:
            raise TooLargeError(
                f"{operator.name} has no meta kernel for these operands, which are too large to run it on zeros. "
                "Ask about a smaller size, or give it one with torch.library.register_fake."
            )
        is_known = all(map(self._memory.knows, operands))
        if not is_known and operator.is_value_dependent:
            self._warn(f"runs {operator.name}, whose result depends on unknown values. It was given zeros.")
        results = operator.call(*args, **kwargs)
        shared = {storage.data_ptr() for operand in operands for storage in storages_of(operand)}
        for tensor in flatten(results):
            self._memory.adopt(tensor, known=is_known, except_at=shared)
        return results

    def _forget_targets(self, operator: Operator, args: Arguments, kwargs: Keywords) -> None:
        unknown = self._memory.unknown
        for target in operator.targets(args, kwargs):
            if target.layout is not torch.strided or target.untyped_storage().data_ptr() not in unknown:
                self._memory.forget_values(target)

    def _refuse_foreign(self, tensor: torch.Tensor) -> None:
        if self._memory.is_foreign(tensor) and all(each.resizable() for each in storages_of(tensor)):
            raise MemvizError("The step reshapes in place a tensor that memviz could not copy. Keep it in a variable.")

    def _build(self, results: Any, operands: list[torch.Tensor], counted: bool) -> Any:
        kind = type(results)
        if kind is Layout:
            return self._memory.ghost(results, counted=counted)
        if kind is shapes.Operand:
            return operands[results.position]
        if kind is tuple or kind is list:
            return kind([self._build(each, operands, counted) for each in results])
        if isinstance(results, torch.Tensor):
            self._memory.adopt(results, counted=counted)
        return results

    def _make_source(self, operator: Operator, args: Arguments, kwargs: Keywords, frame: FrameType) -> Any:
        if operator.is_lift:
            tensor = args[0]
            # Memory that torch cannot resize is NumPy's or a buffer's, and may be the user's own.
            is_torchs = all(storage.resizable() for storage in storages_of(tensor))
            if is_torchs:
                self._memory.adopt(tensor, counted=False)
        else:
            tensor, is_torchs = self._run(operator, args, kwargs, counted=False), True
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if self._tracker.is_in_plain_code and tensor.layout is torch.strided:
            tensor = self._on_source(tensor, frame)
        if is_torchs:
            self._memory.count(tensor)
        return tensor

    def _add_scratch(self, operator: Operator, args: Arguments, results: Any) -> None:
        if self._scratch is None:
            if operator.name in cpu.UNSEEN_SCRATCH:
                self.warnings[_UNSEEN_SCRATCH] = None
            return
        key = kernel_key(operator.name, self._tracker)
        if self._scratch.has_record(key):
            sizes = [tensor.numel() * tensor.element_size() for tensor in flatten((results, args))]
            if size := self._scratch.bytes_for(key, sizes):
                self._ledger.allocate(_SCRATCH_ADDRESS, size)
                self._ledger.free(_SCRATCH_ADDRESS)

    def _expect_overwrite(self, operand: Any, result: torch.Tensor, frame: FrameType) -> None:
        """Undo an effect of watching: under a dispatch mode, autograd's sums and `linear`'s bias copy."""
        if not isinstance(operand, torch.Tensor) or operand.layout is not torch.strided:
            return
        if self._node is not None and not torch.is_grad_enabled():
            if internals.is_view(operand):
                return
        elif self._matmul_at != (id(frame), frame.f_lasti):
            return
        old, new = (self._ledger.entry_at(each.untyped_storage().data_ptr()) for each in (operand, result))
        if old is not None and new is not None:
            self._overwrite = (old, new)

    def _use_holders(self, args: Arguments) -> None:
        for tensor in flatten(args):
            for storage in storages_of(tensor):
                self._tracker.inventory.use_storage(storage.data_ptr())

    def _note(self, text: str) -> None:
        self.notes[text] = None

    def _warn(self, predicate: str) -> None:
        phase, layer, _ = self._ledger.place
        if phase != Phase.BACKWARD:
            subject = "The step" if layer == NO_LAYER else f"'{self._tracker.rows.all[layer].path}'"
            self.warnings[f"{subject} {predicate}"] = None


_UNSEEN_SCRATCH = (
    "Scratch space inside convolution and LSTM kernels is left out, because only a real run shows it. "
    "To include it, profile a small size for real and ask what_if for the large one."
)


def _storage_bytes(tensors: list[torch.Tensor]) -> int:
    return sum(storage.nbytes() for tensor in tensors for storage in storages_of(tensor))


def _lacks_meta_kernel(error: RuntimeError) -> bool:
    return isinstance(error, NotImplementedError) or "meta tensor" in str(error).lower() or "fake impl" in str(error)
