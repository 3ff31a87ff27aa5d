"""Reading what other people's code does, without changing any of it."""
