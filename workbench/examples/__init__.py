"""Small models and passes to learn with. The engine never imports them."""

from workbench.examples.clone_bug import (
    PIPELINE,
    fold_views,
    remove_clones,
    remove_contiguous_clones,
    split_addmm,
)
from workbench.examples.transformer import TinyTransformer, tiny_transformer

__all__ = [
    "PIPELINE",
    "TinyTransformer",
    "fold_views",
    "remove_clones",
    "remove_contiguous_clones",
    "split_addmm",
    "tiny_transformer",
]
