"""Deriving patches from a finding, and keeping those that a rerun proves."""
