"""A profile as a matplotlib figure."""

import io
import itertools
import textwrap
import warnings

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from memviz.analysis.tables import sample_ticks
from memviz.record.trace import CATEGORY_NAMES, PHASE_NAMES, Trace
from memviz.record.units import binary_unit, format_size
from memviz.views.subject import COLOURS, Subject

_MOST_ROWS = 12
_TIMELINE_POINTS = 600
_LONGEST_LABEL = 44
_LINE_LENGTH = 120


class _NotebookFigure(Figure):
    """Shows itself in a notebook without pyplot, whose global state is the user's."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def draw_figure(subject: Subject) -> Figure:
    rows = subject.tree.overview(_MOST_ROWS)[:_MOST_ROWS]
    cautions = [line for text in subject.trace.warnings for line in textwrap.wrap(f"Warning: {text}", _LINE_LENGTH)]
    bars_height = 0.3 * len(rows) + 0.3
    figure = _NotebookFigure(figsize=(9, bars_height + 3.2 + 0.2 * len(cautions)), layout="constrained")
    FigureCanvasAgg(figure)
    bars, timeline = figure.subplots(2, height_ratios=(bars_height, 1.7))
    # Users' names must not be read as mathematics.
    figure.suptitle("\n".join([subject.headline, *cautions]), x=0.01, ha="left", fontsize=10.5, parse_math=False)
    _draw_bars(bars, subject, rows)
    _draw_timeline(timeline, subject.trace)
    present = subject.trace.live.any(axis=0)
    keys = [Patch(color=COLOURS[each], label=CATEGORY_NAMES[each]) for each in np.flatnonzero(present)]
    figure.legend(handles=keys, loc="outside lower center", ncols=max(len(keys), 1), frameon=False, fontsize=9)
    for axes in (bars, timeline):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    return figure


def as_png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def _draw_bars(axes: Axes, subject: Subject, rows: list[int]) -> None:
    sizes = subject.tree.highest[rows]
    totals = sizes.sum(axis=1)
    unit, scale = binary_unit(totals.max(initial=1))
    starts = sizes.cumsum(axis=1) - sizes
    for category, colour in enumerate(COLOURS):
        axes.barh(range(len(rows)), sizes[:, category] / scale, 0.7, starts[:, category] / scale, color=colour)
    for position, (row, total) in enumerate(zip(rows, totals, strict=True)):
        axes.text(
            total / scale,
            position,
            f"  {format_size(total)}  {subject.shape(row)}",
            va="center",
            fontsize=8.5,
        )
    labels = [subject.label(row) for row in rows]
    labels = [each if len(each) <= _LONGEST_LABEL else "…" + each[1 - _LONGEST_LABEL :] for each in labels]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlim(0, 1.4 * totals.max(initial=1) / scale)
    axes.set_xlabel(f"{unit}, each category at its highest", fontsize=9)


def _draw_timeline(axes: Axes, trace: Trace) -> None:
    ticks = sample_ticks(trace, _TIMELINE_POINTS)
    unit, scale = binary_unit(trace.peak_bytes)
    live = trace.live[np.append(ticks, ticks[-1])] / scale
    axes.stackplot(np.arange(len(live)), live.T, colors=COLOURS, step="post", linewidth=0)
    axes.axhline(trace.peak_bytes / scale, color="0.4", linewidth=0.8, linestyle=":")
    start, middles, names = 0, [], []
    for phase, run in itertools.groupby(trace.phase_at[ticks]):
        length = len(list(run))
        if length > len(ticks) / 14:
            middles.append(start + length / 2)
            names.append(PHASE_NAMES[phase])
            axes.axvline(start, color="0.4", linewidth=0.5)
        start += length
    axes.set_xticks(middles, names)
    axes.tick_params(axis="x", length=0)
    axes.set_xlim(0, len(ticks))
    axes.set_ylabel(f"{unit} alive", fontsize=9)
