"""Leaving nodes of a calibrated pt2e graph in float32, as if no quantizer had annotated them."""

from collections.abc import Iterable

from torch.fx import GraphModule, Node

from workbench.graph.modules import attribute

_ANNOTATION = "quantization_annotation"


def is_annotated(node: Node) -> bool:
    annotation = node.meta.get(_ANNOTATION)
    return annotation is not None and bool(annotation.input_qspec_map or annotation.output_qspec)


def drop_observers(module: GraphModule, nodes: Iterable[Node]) -> None:
    """An observer stays for the quantized node that gives its input, and for each that reads it."""
    kept = set(nodes)
    for node in kept:
        del node.meta[_ANNOTATION]
    for observer in module.graph.find_nodes(op="call_module") if kept else ():
        if not hasattr(attribute(module, observer.target), "calculate_qparams"):
            continue
        producer = observer.all_input_nodes[0]
        if is_annotated(producer) and producer.meta[_ANNOTATION].output_qspec:
            continue
        for reader in [user for user in observer.users if not is_annotated(user)]:
            if reader in kept or producer in kept:
                reader.replace_input_with(observer, producer)
        if not observer.users:
            module.graph.erase_node(observer)
