"""Making, mutating and simplifying the graphs that the fuzzer tries."""
