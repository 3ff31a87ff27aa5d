"""Saving a lowering or a recording as one file, and opening it in another process."""
