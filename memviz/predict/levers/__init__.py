"""Pulling the levers on a simulation's copy of the step, by PyTorch's own mechanisms."""
