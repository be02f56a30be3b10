"""The collectives on a network with a known speed."""
