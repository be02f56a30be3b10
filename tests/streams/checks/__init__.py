"""Each function named `check_...` here is a test, which runs in the process over the stubs.

They model rank 0 alone and compute nothing, so they show neither values nor deadlocks.
"""
