"""The judge, the faults that it follows from stage to stage, and the plan of passes."""
