"""What judging finds, as immutable data."""
