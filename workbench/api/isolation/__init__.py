"""A lowering that lives in a child process, so that a death or a hang costs only the child."""
