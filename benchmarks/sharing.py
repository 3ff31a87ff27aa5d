"""The size of a saved BERT-base lowering, and the time to open it: python -m benchmarks.sharing

Times are CPU seconds, and the peer is checking the same lowering in the same process.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workbench as wb
from benchmarks import bert_workload


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def shown(lowering: wb.Lowering) -> wb.Lowering:
    repr(lowering), lowering.summary
    return lowering


def main() -> None:
    model, args = bert_workload.bert()
    passes = bert_workload.with_fault(bert_workload.remove_clones)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    live, checking = timed(lambda: shown(wb.debug(model, args, passes, device="cpu")))
    print(
        f"checked {len(passes)} passes in {checking:.1f} s; the weights take {weights / 1e6:.1f} MB"
    )
    with tempfile.TemporaryDirectory() as folder:
        for with_weights in (True, False):
            path = Path(folder, "bert.wb")
            _, saving = timed(lambda: live.save(path, weights=with_weights))  # noqa: B023
            loaded, opening = timed(lambda: shown(wb.load(path)))  # noqa: B023
            assert loaded.findings == live.findings
            size = path.stat().st_size
            print(f"weights={with_weights}: {size / 1e6:.1f} MB, {size / weights:.3f} of them")
            print(f"  saved in {saving:.1f} s")
            print(f"  opened in {opening:.1f} s, {opening / checking:.2f} of the check")


if __name__ == "__main__":
    main()
