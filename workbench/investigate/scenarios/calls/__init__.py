"""Sequences of calls, with state carried from each to the next."""
