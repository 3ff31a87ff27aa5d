"""Cutting a failure down to the smallest graph, the fewest passes and the smallest sizes."""
