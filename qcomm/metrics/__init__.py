"""Measure the error that a format causes: in a tensor, a checkpoint or a live run."""
