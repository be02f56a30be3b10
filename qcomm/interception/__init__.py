"""Intercept torch's own collectives, to compress them in a region or count them in a profile.

`regions.py` and `profiles.py` are the entry points. Each `c10d::*` op then reaches `dispatch.py`,
which asks `rules.py` whether to pass it on to torch or to `compressed.py`.
"""
