"""The same steps on other inputs: probes, and sequences of calls."""
