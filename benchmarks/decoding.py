"""A pretrained language model generates 8 tokens through ATEN_LOWERING, with each kind of cache.

A fault is then planted that shows from the fifth token on.
Usage: python -m benchmarks.decoding [MODEL]
"""

import sys
import time

import torch
import transformers
from torch.fx import GraphModule

import workbench as wb

TOKENS, FIRST_WRONG = 8, 5


def saturating_positions(last: int) -> object:
    def saturate_positions(gm: GraphModule) -> None:
        """Faulty: as if the table of positions ended early."""
        (positions,) = (node for node in gm.graph.nodes if node.name == "position_ids")
        users = list(positions.users)
        with gm.graph.inserting_before(min(users)):
            clamped = gm.graph.call_function(torch.ops.aten.clamp_max.default, (positions, last))
        clamped.meta["val"] = positions.meta["val"].clamp_max(last)
        for user in users:
            user.replace_input_with(positions, clamped)

    return saturate_positions


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is").input_ids
    for cache in ("dynamic", "static"):
        options = {
            "min_new_tokens": TOKENS,
            "max_new_tokens": TOKENS,
            "cache_implementation": cache,
        }
        started = time.process_time()
        lowering = wb.debug(
            model,
            passes=wb.passes.ATEN_LOWERING,
            calls=lambda m: m.generate(torch.tensor([ids]), do_sample=False, **options),  # noqa: B023
        )
        print(f"== {cache} cache: {time.process_time() - started:.0f} s of CPU\n{lowering}")
        lowering.apply(saturating_positions(len(ids) + FIRST_WRONG - 3))
        print(lowering.verdict, flush=True)
        del lowering


if __name__ == "__main__":
    main(*sys.argv[1:])
