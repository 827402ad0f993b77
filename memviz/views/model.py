"""A profile as the JSON that the browser draws. `labextension/src/view.ts` mirrors it."""

from collections.abc import Mapping
from typing import Any

from memviz.analysis.growth import Growth, describe_growth, peak_candidates, powers_of
from memviz.analysis.tables import sample_ticks
from memviz.record.trace import CATEGORY_NAMES, NO_LAYER, Trace
from memviz.views.subject import COLOURS, Subject, notes_of

_ROWS_AT_FIRST = 12
_TIMELINE_POINTS = 500


def summary_view(subject: Subject, steady: Trace, recorded: Trace, growth: Mapping[str, Growth]) -> dict[str, Any]:
    """`steady` is the prediction at the subject's sizes, from which previews are scaled."""
    trace = subject.trace
    return {
        **_common(subject),
        "place": subject.peak_place,
        "atPeak": trace.live[trace.peak_tick].tolist(),
        "present": (trace.live.any(axis=0) | steady.live.any(axis=0)).tolist(),
        "recordedPeak": recorded.peak_bytes,
        "candidates": [
            [term._asdict() for term in terms]
            for terms in peak_candidates(steady, [growth.get(name) for name in subject.axes])
        ],
        "warnings": list(trace.warnings),
        "findings": [finding.message for finding in subject.findings],
    }


def detail_view(subject: Subject, recorded: Subject, growth: Mapping[str, Growth]) -> dict[str, Any]:
    return {
        **_common(subject),
        "rows": _rows(subject, recorded, growth),
        "timeline": _timeline(subject.trace),
        "notes": notes_of(subject.trace),
    }


def _common(subject: Subject) -> dict[str, Any]:
    return {
        "measured": subject.trace.measured,
        "device": subject.trace.device,
        "sizes": [axis.size for axis in subject.axes.values()],
        "categories": [{"name": name, "colour": colour} for name, colour in zip(CATEGORY_NAMES, COLOURS, strict=True)],
    }


def _rows(subject: Subject, recorded: Subject, growth: Mapping[str, Growth]) -> list[dict[str, Any]]:
    tree, before = subject.tree, recorded.tree
    recorded_rows = {layer.path: row for row, layer in enumerate(before.layers)}
    opened = {before.layers[row].path for row in before.opened(_ROWS_AT_FIRST)}
    rows = []
    for row, layer in enumerate(tree.layers):
        if not tree.is_worth_showing(row):
            continue
        powers = {name: powers_of(each.with_children, layer.path) for name, each in growth.items()}
        old = recorded_rows.get(layer.path)
        rows.append({
            "path": layer.path,
            "name": tree.name(row),
            "parent": None if layer.parent == NO_LAYER else tree.layers[layer.parent].path,
            "type": layer.type,
            "calls": layer.calls,
            "repeats": tree.repeats(row),
            "order": tree.first_run(row),
            "shape": subject.shape(row),
            "shares": list(layer.shares),
            "opened": layer.path in opened,
            "growth": describe_growth(layer.path, tree.highest[row], growth),
            "powers": [powers[name].tolist() if name in powers else [] for name in subject.axes],
            "highest": tree.highest[row].tolist(),
            "atPeak": tree.at_peak[row].tolist(),
            "recorded": {
                "highest": 0 if old is None else int(before.highest[old].sum()),
                "atPeak": 0 if old is None else int(before.at_peak[old].sum()),
            },
        })  # fmt: skip
    return rows


def _timeline(trace: Trace) -> dict[str, Any]:
    ticks = sample_ticks(trace, _TIMELINE_POINTS)
    return {
        "live": trace.live[ticks].tolist(),
        "phases": trace.phase_at[ticks].tolist(),
        "layers": ["" if row == NO_LAYER else trace.layers[row].path for row in trace.layer_at[ticks]],
    }
