"""All that exists for FBGEMM's sake: its signatures, shapes and defaults over our formats.

Users import it under FBGEMM's module names, which only re-export. See docs/migration.md.
"""
