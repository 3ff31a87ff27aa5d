"""Every private torch API that the engine uses, and every difference between torch versions."""

# ruff: noqa: F401
import torch.utils._pytree as pytree
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.fx.graph import PythonCode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as modes_off

from workbench._torch.accelerators import (
    accelerator_hidden,
    default_generators,
    free_device_bytes,
    has_float64,
    is_accelerator,
    synchronize,
)
from workbench._torch.autograd import (
    after_this_backward,
    computes_all_gradients,
    engine_refuses,
    next_node_number,
    node_number,
    own_backwards,
    running_autograd_number,
    transforms_unwound,
    version_of,
    view_base,
    without_the_engine,
)
from workbench._torch.distributed import (
    default_store,
    dtensor_like,
    group_ranks,
    group_timeout,
    has_distributed_types,
    is_dtensor,
    is_faking,
    is_fully_sharded,
    local_tensor,
    wait,
)
from workbench._torch.exported import (
    accepts,
    check_inputs,
    copy_exported,
    drop_input_checks,
    global_hooks_restored,
    lenient_verifier,
    load_exported,
    operators_listed_once,
    passes_input_checks,
    provenance_shared,
    stack_frames_kept,
    unlift,
    with_graph_module,
)
from workbench._torch.graphs import (
    GENERATED_ATTRIBUTES,
    adopt_graph,
    argument_names,
    call_specs,
    calls_only_its_graph,
    code_transformer,
    codegen_of,
    copy_graph,
    flatten_as,
    generate_lazy_code,
    is_erased,
    note_call_specs,
    replace_hooks,
    set_call_specs,
    take_code,
)
from workbench._torch.metadata import Describer
from workbench._torch.nested import (
    is_ragged_size,
    jagged_extent,
    jagged_from,
    jagged_like,
    jagged_parts,
    nested_from,
    nested_parts,
    ragged_id,
    share_ragged_size,
)
from workbench._torch.operators import (
    arguments_by_name,
    call_kernel,
    decomposition_of,
    default_of,
    defining_file,
    dispatch_dump,
    dispatch_keys,
    fake_kernel_file,
    generator_address,
    has_fake_kernel,
    has_python_kernel,
    is_composite,
    is_dispatched,
    is_dispatched_plainly,
    operator_lookup,
    operator_names,
    operator_of,
    operator_path,
    python_kernel_places,
    registering_files,
    schema_mismatch,
    schema_of,
    symbolic_expression,
)
from workbench._torch.parts import (
    attach,
    child_specs,
    custom_op_functions,
    exported_from,
    forward_hooks,
    mode_switches,
    own_modules,
    own_tensors,
    per_channel_quantized,
    per_tensor_quantized,
    sparse_from,
    sparse_parts,
)
from workbench._torch.precision import (
    Precision,
    current_precision,
    full_precision,
    has_coarse_products,
    known_precision,
    precision_set,
    without_tf32,
)
from workbench._torch.storage import (
    clone_bytes,
    copy_on_write,
    has_same_form,
    is_small,
    is_wrapper,
    same_memory,
    share_storage,
    storage_address,
    storage_of,
    version_kept,
    with_flags,
)
from workbench._torch.tracing import (
    core_decompositions,
    is_importing_library,
    make_fx_trace,
    program_holding,
)
from workbench._torch.watching import (
    ProcessSetup,
    cut_off_other_ranks,
    function_modes,
    function_modes_set,
    graph_module_call,
    has_memory,
    is_capturing,
    may_use_accelerator,
    unobserved,
)
