"""Comparing the gradients of stages whose outputs agree."""
