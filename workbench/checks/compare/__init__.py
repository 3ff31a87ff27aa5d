"""The one comparison of two calls, and the rule for rounding."""
