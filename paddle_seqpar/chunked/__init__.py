"""Token-wise layers, the loss and whole blocks, a chunk at a time."""
