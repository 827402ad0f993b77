"""The widget's controls."""

import ipywidgets

from memviz.views.subject import AxisInfo

_REACH = 8
_SHORTEST_SLIDER = 32
_LARGEST_TYPED = 2**31


class SizeControl(ipywidgets.HBox):  # type: ignore[misc]
    """A slider, a box for sizes beyond its end, a button to search, and a line on what it moves."""

    def __init__(self, name: str, axis: AxisInfo) -> None:
        size, is_off = axis.size or 1, axis.problem is not None
        self.slider = ipywidgets.IntSlider(
            size,
            min=1,
            max=max(_REACH * size, _SHORTEST_SLIDER),
            description=name,
            readout=False,
            disabled=is_off,
            style={"description_width": "4em"},
        )
        self._box = ipywidgets.BoundedIntText(size, min=1, max=_LARGEST_TYPED, layout={"width": "6.5em"})
        self.largest = ipywidgets.Button(
            description="Largest",
            tooltip=f"Find the largest {name} within the budget",
            layout={"width": "6em"},
        )
        self._moves = axis.problem or f"moves {', '.join(axis.moves)}"
        self._limit = self._fit = ""
        self._caption = ipywidgets.Label(self._moves)
        self._box.observe(lambda change: self.move_to(change.new), "value")
        self.slider.observe(self._follow_slider, "value")
        super().__init__([self.slider, *([] if is_off else [self._box, self.largest]), self._caption])
        self.add_class("memviz-control").add_class(f"memviz-{name}")

    def move_to(self, size: int) -> None:
        self.slider.max = max(self.slider.max, size)
        self.slider.min = min(self.slider.min, size)
        self.slider.value = size

    def bound(self, *, lowest: int | None = None, highest: int | None = None) -> None:
        self._limit = f"the model accepts {f'up to {highest}' if highest else f'from {lowest}'}"
        self.slider.min, self.slider.max = lowest or self.slider.min, highest or self.slider.max
        self.say_fit(self._fit)

    def say_fit(self, text: str) -> None:
        self._fit = text
        self._caption.value = " · ".join(filter(None, (self._fit, self._limit, self._moves)))

    def _follow_slider(self, change: object) -> None:
        self._box.value = self.slider.value
