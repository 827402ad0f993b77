"""Running a step again on shapes alone, at any size, without touching the user's state."""
