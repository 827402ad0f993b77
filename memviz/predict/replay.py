"""Serving recorded batches to a simulation."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from memviz.capture import internals
from memviz.capture.patching import patched
from memviz.capture.tracker import Tracker
from memviz.isolation.feeds import Feed, Feeds
from memviz.isolation.snapshot import Snapshot
from memviz.isolation.tensor_specs import StorageSpec
from memviz.predict.ghosts import Memory
from memviz.predict.knobs import Kind
from memviz.predict.materials import Materials

_MOST_EVALUATION_BATCHES = 32


class Replay:
    def __init__(self, feeds: Feeds, materials: Materials, memory: Memory, tracker: Tracker) -> None:
        self.notes: dict[str, None] = {}
        self._feeds, self._materials, self._memory, self._tracker = feeds, materials, memory, tracker
        self._served: Counter[Feed] = Counter()
        self._last_trained: dict[Feed, tuple[int, int]] = {}
        self._passes = 0

    def rewind(self) -> None:
        self._served.clear()
        self._last_trained.clear()
        self._passes = 0

    def iterator(self, feed: Feed) -> Iterator[Any]:
        return _Batches(self, feed)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def begin_pass(loader: DataLoader[Any]) -> Iterator[Any]:
            self._passes += 1
            return self.iterator(self._feeds.loader_pass(self._passes - 1, loader))

        with patched(DataLoader, "__iter__", begin_pass):
            yield

    def next_batch(self, feed: Feed) -> Any:
        with internals.without_dispatch_modes():
            snapshot = None if self._is_long_evaluation(feed) else feed.batch(self._served[feed])
            if snapshot is None:
                raise StopIteration
            self._served[feed] += 1
            return self._load(feed, snapshot)

    def _is_long_evaluation(self, feed: Feed) -> bool:
        passes, served = self._tracker.progress.backward_passes, self._served[feed]
        if self._last_trained.setdefault(feed, (passes, served))[0] != passes:
            self._last_trained[feed] = (passes, served)
        if served - self._last_trained[feed][1] < _MOST_EVALUATION_BATCHES:
            return False
        self.notes[f"A loop with no backward pass was followed for {_MOST_EVALUATION_BATCHES} batches."] = None
        return True

    def _load(self, feed: Feed, snapshot: Snapshot) -> Any:
        self._tracker.locate_caller()
        storages: dict[StorageSpec, torch.UntypedStorage] = {}
        number = self._feeds.all.index(feed)

        def supply(spec: Any) -> torch.Tensor:
            is_dense = spec in snapshot.tensors
            source = ((Kind.BATCH, (number, snapshot.tensors.index(spec))), feed.label) if is_dense else None
            tensor = self._materials.build(spec, storages, source)
            if not is_dense or spec.storage.is_torchs:
                self._memory.count(tensor)
            return tensor

        return snapshot.load(supply)


class _Batches:
    def __init__(self, replay: Replay, feed: Feed) -> None:
        self._replay, self._feed = replay, feed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._replay.next_batch(self._feed)

    def close(self) -> None:
        """As a generator has."""
