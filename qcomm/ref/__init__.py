"""The reference back end: the specification, in plain torch operations, for any device."""
