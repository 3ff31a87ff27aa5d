"""Two programs that share no history, judged as if a pass had made one of the other."""
