"""Tensors: their storages, their comparison, and the judgement of rounding."""
