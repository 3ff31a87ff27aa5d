"""One family of findings to a file, each with its explanation."""
