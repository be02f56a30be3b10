"""The host's time in each call, beside torch's."""
