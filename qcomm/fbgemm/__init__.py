"""FBGEMM compatibility: its signatures, shapes and defaults, over qcomm's formats.

Users import it under FBGEMM's module names, which only re-export. See docs/migration.md.
"""
