"""A small language of explicit vectors, in which the CPU kernels are written."""
