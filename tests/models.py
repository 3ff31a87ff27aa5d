"""Real architectures, built small from their configuration."""

import torch
import transformers
from torch import nn


def _tokens():
    return torch.randint(0, 100, (2, 9))


def bert(layers=2, attention="eager"):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=64,
        initializer_range=0.15,
        attn_implementation=attention,
    )
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[1, 6:] = 0
    return transformers.BertModel(config).eval(), (_tokens(), mask)


def gpt2(layers=2, attention="eager"):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=100,
        n_embd=32,
        n_layer=layers,
        n_head=4,
        n_positions=16,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=0,
        attn_implementation=attention,
    )
    return transformers.GPT2Model(config).eval(), (_tokens(),)


def llama(layers=2):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=64,
        initializer_range=0.15,
        use_cache=False,
        attn_implementation="eager",
    )
    return transformers.LlamaModel(config).eval(), (_tokens(),)


def resnet():
    import torchvision  # A GPU box may lack it.

    torch.manual_seed(0)
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 10)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 2)
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, 0, 0.2)
    return model.eval(), (torch.randn(2, 3, 32, 32),)


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)
    return nn.Sequential(*layers).eval(), (torch.randn(5, 8),)


class Stateful(nn.Module):
    """Writes to a buffer and to an input, draws random numbers, and keeps Python state."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("total", torch.ones(4))
        self.calls, self.seen = 0, []

    def forward(self, x, state):
        self.calls += 1
        self.seen.append(x.shape)
        self.total.mul_(0.5).add_(x.mean(0))
        state[1:].add_(self.total[1:])
        return self.norm(self.fc(x)).tanh() * state + torch.rand_like(x) / 2.0


def stateful():
    torch.manual_seed(0)
    return Stateful(), (torch.randn(3, 4), torch.randn(4))
