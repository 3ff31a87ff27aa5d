"""Searching other legal inputs for faults that the example hides."""
