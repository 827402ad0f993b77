"""Text, figure and widget, all drawn from one view model."""
