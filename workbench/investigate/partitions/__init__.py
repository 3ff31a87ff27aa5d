"""Noting how partitioners cut a graph, and why they leave a node out."""
