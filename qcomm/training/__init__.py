"""What lasts from one training step to the next: formats, residuals and checkpoints."""
