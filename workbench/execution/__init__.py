"""Running graphs node by node, reusing what the previous stage computed."""
