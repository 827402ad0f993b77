"""Finding what sets the batch size and the sequence length."""
