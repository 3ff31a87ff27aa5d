"""From a pass alone to the graphs that break it."""
