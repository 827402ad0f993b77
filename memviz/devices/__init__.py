"""What a device's kernels allocate, where that differs from the shapes alone."""
