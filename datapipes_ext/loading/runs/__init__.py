"""The loader's side, which alone knows of ranks: reading an epoch, and its state."""
