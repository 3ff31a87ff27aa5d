"""Putting the cause of a finding into words."""
