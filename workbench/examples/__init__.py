"""Small models and passes to learn with. The engine never imports them."""

from workbench.examples.bmm_bug import compose_bmm
from workbench.examples.clone_bug import (
    PIPELINE,
    fold_views,
    remove_clones,
    remove_contiguous_clones,
    split_addmm,
)
from workbench.examples.convnet import TinyConvNet, tiny_convnet
from workbench.examples.dim_order_bugs import (
    remove_dim_order_clones,
    remove_same_order_clones,
    shielded_program,
)
from workbench.examples.transformer import TinyTransformer, tiny_transformer

__all__ = [
    "PIPELINE",
    "TinyConvNet",
    "TinyTransformer",
    "compose_bmm",
    "fold_views",
    "remove_clones",
    "remove_contiguous_clones",
    "remove_dim_order_clones",
    "remove_same_order_clones",
    "shielded_program",
    "split_addmm",
    "tiny_convnet",
    "tiny_transformer",
]
