"""Every private PyTorch API that memviz relies on, so that an upgrade breaks one file and says so."""

import contextlib
import ctypes
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from memviz.errors import MemvizError

OLDEST_TORCH = "2.11.0a0"

if torch.__version__ < OLDEST_TORCH:
    raise MemvizError(f"memviz needs torch 2.11 or newer, and found {torch.__version__}. Upgrade torch.")

try:
    from torch._C._dynamo import eval_frame as _eval_frame
    from torch._C._profiler import _EventType, _RecordFunctionFast, _TensorMetadata
    from torch._ops import OpOverload
    from torch.nn.modules import module as _module
    from torch.nn.modules.loss import _Loss
    from torch.optim import optimizer as _optimizer
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    _C: Any = torch._C
    next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
    current_autograd_node: Callable[[], Any] = _C._current_autograd_node
    profiler_is_running: Callable[[], bool] = _C._autograd._profiler_enabled
    _storage_from_pointer = _C._construct_storage_from_data_pointer
    _has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    _set_strategy = _eval_frame.set_code_exec_strategy

    # Patch points, as (owner, attribute).
    MODULE_CALL = (torch.nn.Module, torch.nn.Module._call_impl.__name__)
    RUN_BACKWARD = (torch.autograd, vars(torch.autograd)["_engine_run_backward"].__name__)
except (ImportError, AttributeError, KeyError) as missing:
    raise MemvizError(
        f"memviz does not know the internals of torch {torch.__version__} ({missing}). "
        "Upgrade torch-memviz, or use an older torch."
    ) from missing

__all__ = ["OpOverload"]

ALLOCATION_EVENT = _EventType.Allocation
OPERATOR_EVENT = _EventType.TorchOp
BACKWARD_NODE_PREFIX = "autograd::engine::evaluate_function"
LoaderIterator = _BaseDataLoaderIter
LossModule = _Loss
OperandMetadata = _TensorMetadata
without_dispatch_modes = _disable_current_modes

_CPU = torch.device("cpu")
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing compiles during a simulation, and the default guard costs a wrapper per operator.
        return False


def load_meta_kernels() -> None:
    """Import what meta kernels would otherwise import on first use."""
    importlib.import_module("torch._dynamo")


def global_hook_tables() -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the namespace and name of each table of hooks that apply to every module or optimizer."""
    for namespace in (vars(_module), vars(_optimizer)):
        for name, table in namespace.items():
            if name.startswith("_global_") and isinstance(table, dict):
                yield namespace, name


def own_tensors(module: torch.nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return a module's own parameters, and its buffers together with its other tensor attributes."""
    others = (*module._buffers.values(), *vars(module).values())
    return (
        [parameter for parameter in module._parameters.values() if parameter is not None],
        [value for value in others if isinstance(value, torch.Tensor)],
    )


def tensor_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Return the hooks that run on a tensor's gradient, and those that run once it is accumulated."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    before, after = (list(table.values()) if table else [] for table in tables)
    return before, after


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values of a sparse tensor without coalescing it."""
    return tensor._indices(), tensor._values()


def sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())


def keeps_saved_tensors(node: Any, most_nodes: int = 50) -> bool:
    """Whether the first nodes of a graph still hold tensors for a backward pass."""
    nodes = [node]
    for each in nodes:
        for name in dir(each):
            if name.startswith("_raw_saved_") and isinstance(getattr(getattr(each, name), "data", None), torch.Tensor):
                return True
        nodes += [child for child, _ in each.next_functions if child is not None][: most_nodes - len(nodes)]
    return False


def is_in_function_transform() -> bool:
    return _C._functorch.maybe_current_level() is not None


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def as_subclass(cls: type[torch.Tensor], tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Return a leaf of the given class on the same storage, bypassing the class's constructor."""
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def storage_at(address: int, size: int) -> torch.UntypedStorage:
    """Return a CPU storage over memory that it does not own."""
    storage: torch.UntypedStorage = _storage_from_pointer(address, _CPU, size)
    return storage


def schema_of(op: OpOverload) -> Any:
    return op._schema


def direct_call(op: OpOverload) -> Callable[..., Any]:
    """Return the operator's native entry point, which saves a Python frame per call."""
    return op._op


def is_dispatched(op: OpOverload) -> bool:
    """Whether the dispatcher knows this operator. Some exist for TorchScript only."""
    return bool(_C._dispatch_has_kernel(op.name()))


def is_composite(op: OpOverload) -> bool:
    """Whether the CPU runs this operator by calling other operators."""
    return is_dispatched(op) and _has_kernel(op.name(), _COMPOSITE) and not _has_kernel(op.name(), "CPU")


def run_composite(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def mark(name: str) -> None:
    """Put a named instant among the profiler's events."""
    with _RecordFunctionFast(name):
        pass


def event_tree(profiler: torch.autograd.profiler.profile) -> list[Any]:
    results: Any = profiler.kineto_results
    return list(results.experimental_event_tree())


def loader_behind(iterator: Any) -> torch.utils.data.DataLoader[Any]:
    """Return a loader of the same batches as a loader's iterator, which cannot itself be copied."""
    dataset, sampler = iterator._dataset, iterator._index_sampler
    if not iterator._auto_collation:
        return torch.utils.data.DataLoader(dataset, batch_size=None, collate_fn=iterator._collate_fn)
    return torch.utils.data.DataLoader(dataset, sampler.batch_size, collate_fn=iterator._collate_fn)


def hide_from_compiler(code: CodeType, *, callees_too: bool) -> None:
    """Keep `torch.compile` from compiling memviz's own functions when they run inside compiled code."""
    action = _eval_frame._FrameAction
    callees = action.SKIP if callees_too else action.DEFAULT
    _set_strategy(code, _eval_frame._FrameExecStrategy(action.SKIP, callees))


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return the module that a `torch.compile` wrapper wraps."""
    return module._modules.get("_orig_mod")


@contextlib.contextmanager
def native_warnings_off() -> Iterator[None]:
    """Silence c10's log, which complains when a tensor older than the profiler is freed.

    There is no Python API for its level. A build that does not export the flag stays noisy.
    """
    level = ctypes.c_int()
    for library in (Path(torch.__file__).parent / "lib").glob("libc10.*"):
        with contextlib.suppress(OSError, ValueError):
            level = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    errors_only = 2
    previous, level.value = level.value, max(level.value, errors_only)
    try:
        yield
    finally:
        level.value = previous
