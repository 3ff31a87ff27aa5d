"""Looking inside a pass as it runs: its branches, and why it left a node alone."""
