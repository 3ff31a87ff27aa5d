"""What people really compile gives the unwatched bits inside a watch, and ends `ok`."""

import contextlib
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import workbench as wb

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    settings = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(settings)


def generate_with_a_static_cache():
    model = llama().eval()
    model.forward = torch.compile(model.forward, backend="aot_eager")
    prompt = torch.tensor([[3, 4, 5]])
    return model.generate(prompt, max_new_tokens=4, do_sample=False, cache_implementation="static")


def train_gpt2():
    settings = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=8, use_cache=False
    )
    model = transformers.GPT2LMHeadModel(settings).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule, compiled = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.compile(model)
    for _ in range(2):
        for tokens in torch.randint(50, (2, 2, 8)):
            with torch.autocast("cpu", torch.bfloat16):
                loss = compiled(tokens, labels=tokens).loss
            (loss / 2).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return model.state_dict(), torch.get_rng_state()


def compile_each_block():
    model = llama()
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    tokens = torch.randint(50, (2, 5))
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return [weight.grad for weight in model.parameters()]


def int8_weights():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 8), nn.ReLU()).eval()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    with torch.no_grad():
        return torch.compile(model)(torch.randn(4, 32))


def compiled_optimizer(backend):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @torch.compile(backend=backend)
    def step():
        optimizer.step()
        schedule.step()

    for _ in range(3):
        model(torch.randn(2, 4)).sum().backward()
        step()
    return model.state_dict(), schedule.get_last_lr()


@pytest.mark.parametrize(
    "work",
    [
        generate_with_a_static_cache,
        train_gpt2,
        compile_each_block,
        int8_weights,
        pytest.param(partial(compiled_optimizer, "aot_eager"), id="optimizer"),
        pytest.param(partial(compiled_optimizer, "inductor"), id="optimizer with Inductor"),
    ],
)
def test_the_bits_are_the_same_and_the_outcome_is_ok(work):
    def result_in(block):
        torch.compiler.reset(), torch.manual_seed(0)
        with block as recording:
            return work(), recording

    got, recording = result_in(wb.watch())
    torch.testing.assert_close(got, result_in(contextlib.nullcontext())[0], rtol=0, atol=0)
    assert recording.outcome == "ok", str(recording)
