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
from workbench.examples.custom_ops import (
    deformable_block,
    fuse_swish,
    fuse_swish_into,
    fuse_swish_with_hidden_write,
    fuse_swish_with_wrong_fake,
    fuse_swish_without_kernel,
    gated_block,
    lower_deform_conv2d_swapping_offsets,
)
from workbench.examples.dim_order_bugs import (
    remove_dim_order_clones,
    remove_same_order_clones,
    shielded_program,
)
from workbench.examples.nested import sentence_encoder, to_jagged_with_even_offsets
from workbench.examples.resize import (
    fold_ratio,
    image_pyramid,
    lower_resize_with_pytorch_half_pixel,
    resampler,
)
from workbench.examples.transformer import TinyTransformer, tiny_transformer

__all__ = [
    "PIPELINE",
    "TinyConvNet",
    "TinyTransformer",
    "compose_bmm",
    "deformable_block",
    "fold_ratio",
    "fold_views",
    "fuse_swish",
    "fuse_swish_into",
    "fuse_swish_with_hidden_write",
    "fuse_swish_with_wrong_fake",
    "fuse_swish_without_kernel",
    "gated_block",
    "image_pyramid",
    "lower_deform_conv2d_swapping_offsets",
    "lower_resize_with_pytorch_half_pixel",
    "remove_clones",
    "remove_contiguous_clones",
    "remove_dim_order_clones",
    "remove_same_order_clones",
    "resampler",
    "sentence_encoder",
    "shielded_program",
    "split_addmm",
    "tiny_convnet",
    "tiny_transformer",
    "to_jagged_with_even_offsets",
]
