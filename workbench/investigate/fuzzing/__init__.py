"""Finding the graph that breaks a pass, from the pass alone."""
