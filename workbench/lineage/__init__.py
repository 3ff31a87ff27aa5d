"""Which node of one graph became which of the next, and what a pass did to it."""
