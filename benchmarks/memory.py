"""Peak resident memory, each case in a process of its own. Linux only.

python -m benchmarks.memory
It downloads google-bert/bert-base-uncased.
"""

import gc
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

import workbench as wb
from benchmarks import bert_workload as workload

BUDGET = 500e6


def resident(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def llama_70b() -> None:
    config = transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_hidden_layers=80,
        attn_implementation="eager",
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).eval()
        tokens = torch.zeros(1, 2048, dtype=torch.long)
    started = time.perf_counter()
    verdict = wb.debug(model, tokens, [workload.remove_clones], device="meta").verdict
    assert verdict is not None and "cannot merge" in verdict.cause
    count = sum(weight.numel() for weight in model.parameters())
    print(
        f"{count / 1e9:.0f}B weights on meta: {len(verdict.sites)} sites in "
        f"{time.perf_counter() - started:.0f} s, process peak {resident('VmHWM') / 1e6:.0f} MB"
    )


def nudge(gm: torch.fx.GraphModule) -> None:
    """Changes the rounding of the first norm, and with it every activation."""
    node = workload.calls(gm, workload.aten.native_layer_norm.default)[0]
    node.update_arg(4, node.args[4] + 1e-9)


def bert(passes: int) -> None:
    transformers.logging.set_verbosity_error()
    name = "google-bert/bert-base-uncased"
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager").eval()
    torch.manual_seed(0)
    tokens = torch.randint(1000, 9000, (1, 128))
    with torch.no_grad():
        model(tokens)
    weights = sum(w.nbytes for w in model.parameters() if w.sum().isfinite())  # Pages them in.
    gc.collect()
    loaded = resident("VmRSS")
    lowering = wb.debug(model, tokens, [nudge] * passes, device="cpu", memory_budget=BUDGET)
    assert lowering.verdict is None and lowering[-1].status == "close", lowering
    above = resident("VmHWM") - loaded
    print(
        f"{passes} passes: peak {above / 1e6:.0f} MB above the loaded model, "
        f"{above / (weights + BUDGET):.2f} of weights plus budget"
    )


def rsqrt_to_pow(gm: torch.fx.GraphModule) -> None:
    for node in workload.calls(gm, workload.aten.rsqrt.default):
        node.target, node.args = workload.aten.pow.Tensor_Scalar, (node.args[0], -0.5)


def last_softmax_over_queries(gm: torch.fx.GraphModule) -> None:
    workload.calls(gm, workload.aten._softmax.default)[-1].update_arg(1, -2)


def llama_1b() -> None:
    """Needs 10 GB."""
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_hidden_layers=18,
        attn_implementation="eager",
        use_cache=False,
    )
    torch.manual_seed(0)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(9000, (1, 64))
    started, passes = time.process_time(), [rsqrt_to_pow, last_softmax_over_queries]
    verdict = wb.debug(model, tokens, passes, device="cpu", memory_budget=BUDGET).verdict
    assert verdict is not None and verdict.stage == "last_softmax_over_queries", verdict
    weights = sum(weight.nbytes for weight in model.parameters())
    print(
        f"{weights / 1e9:.2f} GB of weights: located in {time.process_time() - started:.0f} CPU s, "
        f"process peak {resident('VmHWM') / 1e9:.2f} GB"
    )


def main() -> None:
    if len(sys.argv) == 1:
        for case in ("llama", "1b", "5", "20", "60"):
            subprocess.run([sys.executable, "-m", "benchmarks.memory", case], check=True)
    elif sys.argv[1] == "llama":
        llama_70b()
    elif sys.argv[1] == "1b":
        llama_1b()
    else:
        bert(int(sys.argv[1]))


if __name__ == "__main__":
    main()
