"""Small lowering bugs, most re-created from public reports, and correct pipelines (`ok_*`).

Each `EXPECT` is model-labelled and was confirmed with plain torch 2.14.1. `needs` marks a bug that
the example input hides, or that only gradients show. `op` is part of the blamed node's target: an
operator, the name of a buffer, or `output`.
"""
