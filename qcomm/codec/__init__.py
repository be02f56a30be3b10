"""The codec kernels as functions and torch ops, and the choice of back end."""
