"""The kernels beside a copy, torch's cast and `torch.compile`."""
