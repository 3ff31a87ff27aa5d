"""Finding the node at which a difference begins."""
