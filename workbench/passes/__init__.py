"""Correct, ordinary FX passes. They use nothing of the workbench's engine.

Each takes a GraphModule with `meta["val"]`, edits it in place, recompiles it and returns it.
"""

from workbench.passes.compose_bmm import compose_bmm
from workbench.passes.compose_chunk import compose_chunk
from workbench.passes.compose_linear import compose_linear
from workbench.passes.compose_upsampling import compose_upsampling
from workbench.passes.eliminate_common_subexpressions import eliminate_common_subexpressions
from workbench.passes.eliminate_dead_code import eliminate_dead_code
from workbench.passes.fold_batch_norm import fold_batch_norm
from workbench.passes.fold_constants import fold_constants
from workbench.passes.functionalize_inplace import functionalize_inplace
from workbench.passes.lower_deform_conv2d import lower_deform_conv2d
from workbench.passes.lower_resize import keep_upsampling, lower_resize
from workbench.passes.merge_slices import merge_slices
from workbench.passes.remove_clones import remove_clones
from workbench.passes.remove_noop_dim_order_clones import remove_noop_dim_order_clones
from workbench.passes.to_channels_last import to_channels_last
from workbench.passes.to_dtype import to_dtype
from workbench.passes.to_jagged import to_jagged
from workbench.passes.use_single_outputs import use_single_outputs
from workbench.passes.view_to_reshape import view_to_reshape

ATEN_LOWERING = (
    functionalize_inplace,  # First: every later pass keeps clear of memory that is written to.
    use_single_outputs,
    compose_bmm,
    compose_linear,  # After compose_bmm, which recovers the product of a non-contiguous input.
    compose_chunk,
    merge_slices,
    view_to_reshape,
    remove_clones,  # After view_to_reshape: a reshape does not need the clone that a view did.
    fold_constants,
    fold_batch_norm,  # After fold_constants, which makes an attribute of a computed weight.
    eliminate_common_subexpressions,
    eliminate_dead_code,
)

__all__ = [
    "ATEN_LOWERING",
    "compose_bmm",
    "compose_chunk",
    "compose_linear",
    "compose_upsampling",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "fold_batch_norm",
    "fold_constants",
    "functionalize_inplace",
    "keep_upsampling",
    "lower_deform_conv2d",
    "lower_resize",
    "merge_slices",
    "remove_clones",
    "remove_noop_dim_order_clones",
    "to_channels_last",
    "to_dtype",
    "to_jagged",
    "use_single_outputs",
    "view_to_reshape",
]
