"""What the commands, the tests and the benchmarks share. None of it is public."""
