"""Temporary changes to other people's objects."""

import contextlib
from collections.abc import Iterator
from typing import Any

MISSING: Any = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute for the length of the block."""
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    original = MISSING if is_inherited else getattr(owner, name)
    try:
        setattr(owner, name, replacement)
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextlib.contextmanager
def restored(namespace: dict[str, Any]) -> Iterator[None]:
    """Undo whatever the block binds or deletes in a dictionary."""
    saved = dict(namespace)
    try:
        yield
    finally:
        for name in namespace.keys() - saved.keys():
            del namespace[name]
        namespace.update(saved)
