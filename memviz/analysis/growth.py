"""How each layer's memory grows with a size, from exact traces at two sizes."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memviz.analysis.tables import bytes_at, highest_bytes
from memviz.analysis.tree import build_tree
from memviz.record.trace import Category, Column, Phase, Trace

Powers = NDArray[np.float64]

_PER_EXAMPLE = [Category.INPUTS, Category.ACTIVATIONS]
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class Growth(NamedTuple):
    """The power of a size with which bytes grow, by layer path and then by category."""

    own: dict[str, Powers]
    with_children: dict[str, Powers]


class Term(NamedTuple):
    category: int
    size: int
    powers: tuple[float, ...]
    """One for each axis."""


def measure_growth(first: Trace, second: Trace, ratio: float) -> Growth:
    """`second` is the same step at `ratio` times the size."""

    def powers(before: Column, after: Column) -> dict[str, Powers]:
        others = {layer.path: row for layer, row in zip(second.layers, after, strict=True)}
        after = np.array(
            [others.get(layer.path, row) for layer, row in zip(first.layers, before, strict=True)]
        )
        factors = np.where((before > 0) & (after > 0), after / np.maximum(before, 1), 1)
        table = (np.log(factors) / math.log(ratio)).clip(0, None).round(2)
        return {layer.path: row for layer, row in zip(first.layers, table, strict=True)}

    return Growth(
        own=powers(highest_bytes(first), highest_bytes(second)),
        with_children=powers(build_tree(first).highest, build_tree(second).highest),
    )


def powers_of(table: dict[str, Powers], path: str) -> Powers:
    return table.get(path, np.zeros(len(Category)))


def describe_growth(sizes: Column, powers: dict[str, Powers]) -> str:
    """Return how a row with these bytes by category grows, such as `∝ batch·seq²`."""
    grows = np.any([row >= 0.15 for row in powers.values()], axis=0) & (sizes > 0)
    if not powers:
        return ""
    if not grows.any():
        return "fixed"
    if sizes[grows].sum() < sizes.sum() / 10:
        return "mostly fixed"
    # Temporaries mix buffers of the weights' size with those of the batch's, so they decide last.
    main = max(np.flatnonzero(grows), key=lambda category: (category in _PER_EXAMPLE, sizes[category]))
    factors = [name + _exponent(row[main]) for name, row in powers.items() if row[main] >= 0.15]
    return "∝ " + "·".join(factors)


def _exponent(power: float) -> str:
    if abs(power - round(power)) < 0.15:
        return "" if round(power) == 1 else str(round(power)).translate(_SUPERSCRIPTS)
    return f"^{power:.1f}"


def peak_candidates(trace: Trace, growths: list[Growth | None]) -> list[list[Term]]:
    """Return the moments that could be the peak at another size, each as terms that scale by themselves.

    A line through peaks would be wrong, since the peak moves from the optimizer to backward as sizes grow.
    """
    totals = trace.live.sum(axis=1)
    transient = trace.live[:, Category.INPUTS :].sum(axis=1)
    ticks = {int(transient.argmax())}
    ticks |= {int(np.where(trace.phase_at == phase, totals, -1).argmax()) for phase in Phase}
    candidates = []
    for tick in sorted(ticks):
        terms: dict[tuple[int, tuple[float, ...]], int] = {}
        table = bytes_at(trace, tick)
        for row, category in zip(*table.nonzero(), strict=True):
            path = trace.layers[row].path
            powers = tuple(float(powers_of(each.own, path)[category]) if each else 0.0 for each in growths)
            key = (int(category), powers)
            terms[key] = terms.get(key, 0) + int(table[row, category])
        candidates.append([Term(category, size, powers) for (category, powers), size in terms.items()])
    return candidates
