"""Comparing tensors and graphs. Nothing here runs a graph."""
