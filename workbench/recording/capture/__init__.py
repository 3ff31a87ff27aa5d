"""From a model and its inputs to a graph, with the eager results to judge it against."""
