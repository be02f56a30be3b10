"""See torch's own collectives: to compress them in a region, or to count them in a profile."""
