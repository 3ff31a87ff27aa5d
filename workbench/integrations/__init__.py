"""Ways in for other projects' pipelines."""
