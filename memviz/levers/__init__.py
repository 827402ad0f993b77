"""The changes that make a step fit, as plain data, and the PyTorch code for each."""
