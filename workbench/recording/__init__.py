"""Making steps: tracing a model, calling passes, and watching compilers."""
