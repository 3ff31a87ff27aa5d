"""The fuzzer, joined to the judge and to a child process."""
