"""Lower pretrained T5-small to float16, and check the set to keep in float32 with plain torch."""

import time

import torch
import transformers

import workbench as wb

NAME = "google-t5/t5-small"


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.t5 = transformers.T5ForConditionalGeneration.from_pretrained(NAME).eval()

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return self.t5(input_ids=source, decoder_input_ids=target, use_cache=False).logits


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(NAME), Logits()
    source = tokenizer("translate English to German: Hello", return_tensors="pt").input_ids
    args = source, torch.tensor([[0, 5]])
    lowering = wb.debug(model, args, [wb.passes.to_dtype(torch.float16)], device="cpu")
    print(lowering)
    started, fixes = time.process_time(), lowering.fixes()
    print(f"the search took {time.process_time() - started:.0f} s")
    program, expected = torch.export.export(model, args).run_decompositions(), model(*args)
    for fix in (each for each in fixes if each.keep):
        result = wb.passes.to_dtype(torch.float16, fix.keep)(program.module())(*args)
        snr = 20 * torch.log10(expected.norm() / (result - expected).norm())
        print(f"{fix}\n  plain torch: {snr:.1f} dB")


if __name__ == "__main__":
    main()
