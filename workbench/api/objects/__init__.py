"""The objects that users hold: a lowering, its stages and fixes, and a recording."""
