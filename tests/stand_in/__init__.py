"""Stand-in GPUs: tensors that say they are on a device, and whose numbers the CPU computes.

    python -m pytest -p tests.stand_in.cuda tests/gpu
    python -m pytest -p tests.stand_in.no_float64 tests/gpu/test_no_float64.py

Importing either plugin changes torch for good, in this process and in its Python children.
Storages, strides, aliasing and values are real, and the rules follow torch's source. A stand-in
shows nothing of real kernels' rounding or speed, of the real driver, concurrent streams, cuDNN,
Triton or NCCL.

| Module | Job |
|---|---|
| `machine` | The devices' state: what tests count and switch |
| `memory` | Device tensors on host memory |
| `dispatch` | A device kernel for each operator, made from the CPU's |
| `kernels` | Where CUDA's kernels differ from the CPU's |
| `attention` | Fused attention, and when it is chosen |
| `nested` | The kernels of nested tensors that bypass the dispatcher |
| `runtime` | `torch.accelerator`, `torch.cuda` and events |
| `autograd` | Backward, on autograd's own device threads |
| `graphs` | Capturing a CUDA graph, and the reuse of memory under `reduce-overhead` |
| `children` | The same stand-in in child processes |
"""
