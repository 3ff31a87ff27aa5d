"""Find the stride bug in pretrained models on the stand-in GPU: python -m benchmarks.stand_in

The models are downloaded from Hugging Face. It exits with 1 if the bug is missed in any.
"""

import importlib
import sys

from transformers import AutoModel, AutoTokenizer

import workbench as wb
from workbench import examples

MODELS = ("google-bert/bert-base-uncased", "openai-community/gpt2")
TEXT = "A clone keeps the values, but it may also be what makes a tensor contiguous."


def finds_the_bug(name: str, home: str) -> bool:
    model = AutoModel.from_pretrained(name, attn_implementation="eager", use_cache=False)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    lowering = wb.debug(model.eval().to(home), tokens.to(home), examples.PIPELINE)
    verdict = lowering.verdict
    print(f"{name}, from {home} on {lowering.device}: {verdict and verdict.headline}")
    return (
        verdict is not None
        and lowering.device.type == "cuda"
        and (verdict.kind, verdict.stage) == ("crash", "remove_clones")
        and len(verdict.sites) == model.config.num_hidden_layers
    )


def main() -> int:
    importlib.import_module("tests.stand_in.cuda")
    found = [finds_the_bug(name, home) for name in MODELS for home in ("cpu", "cuda")]
    return int(not all(found))


if __name__ == "__main__":
    sys.exit(main())
