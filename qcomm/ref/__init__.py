"""The reference backend: the specification, in plain torch operations, for any device."""
