"""The codec kernels as functions and torch ops, the choice of backend, and the launch cache."""
