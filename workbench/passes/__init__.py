"""Correct, ordinary FX passes. They use nothing of the workbench's engine."""
