"""`make gpu-report`."""
