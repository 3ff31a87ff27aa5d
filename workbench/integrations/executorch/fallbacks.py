"""What ExecuTorch's partitioners leave outside their delegates, and why."""

import sys
from functools import partial
from typing import Any

from torch.fx import GraphModule

from workbench.plugins import Hooks

_PARTITIONER = "executorch.exir.backend.partitioner"
_REASONS = "executorch.exir.backend.utils"
_BY_CONFIG = "executorch.exir.backend.canonical_partitioners.config_partitioner"


def _hook_partitioners(hooks: Hooks) -> None:
    def partition(run: Any, partitioner: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(partitioner, *args, **kwargs)
        root, specs = result.tagged_exported_program.graph_module, result.partition_tags
        names = {tag: f"{spec.backend_id} {n}" for n, (tag, spec) in enumerate(specs.items())}
        parts = {}
        for module in (each for each in root.modules() if isinstance(each, GraphModule)):
            for node in module.graph.nodes:
                if getattr(node.target, "__name__", "") == "executorch_call_delegate":
                    parts[node] = node.args[0].target  # An earlier partitioner's.
                elif part := names.get(node.meta.get("delegation_tag")):
                    parts[node] = part
        hooks.partitioned(type(partitioner).__name__, root, parts)
        return result

    hooks.intercept(sys.modules[_PARTITIONER].Partitioner.__call__, partition)


def _hook_reasons(hooks: Hooks) -> None:
    def reject(run: Any, reporter: Any, node: Any, reason: str) -> Any:
        hooks.turned_down(node, str(reason))
        return run(reporter, node, reason)

    utils = sys.modules[_REASONS]
    hooks.intercept(utils.WhyNoPartition.__call__, reject)
    hooks.intercept(utils.WhyNoPartitionReporter.report_reject, reject)


def _hook_configs(hooks: Hooks) -> None:
    base = sys.modules[_BY_CONFIG].ConfigerationBasedPartitioner
    hooks.intercept(base.get_matched_nodes_from_configs, partial(_match, hooks, set()))


def _match(hooks: Hooks, hooked: set[Any], run: Any, partitioner: Any, ep: Any) -> Any:
    """Note the reasons of a partitioner that has a config, with a test, for each operator."""
    configs = partitioner.target_partitioner_configs
    name_of = sys.modules[_BY_CONFIG].format_target_name
    for check in {type(config).check_constraints for config in configs.values()} - hooked:
        hooked.add(check)
        hooks.record_support(check)
    for node in ep.graph.nodes:
        if node.op == "call_function" and name_of(node.target.__name__) not in configs:
            hooks.turned_down(
                node, f"`{type(partitioner).__name__}` has no config for its operator"
            )
    return run(partitioner, ep)


HOOKS = {_PARTITIONER: _hook_partitioners, _REASONS: _hook_reasons, _BY_CONFIG: _hook_configs}
