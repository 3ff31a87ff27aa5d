"""A watch only reads: a program has the same results and side effects with and without one."""

import collections
import contextlib
import functools
import gc
import os
import queue
import random
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from workbench.integrations.inductor import graphs
from workbench.recording.hooks import copies

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("afresh")]


# Each makes one kind of awkward state. It gives a step that uses it, and a function that reads it.


def slots(folder):
    class Box:
        __slots__ = ("count", "total")

    box = Box()
    box.count, box.total = 0, torch.zeros(4)

    def step(x):
        box.count += 1
        box.total = box.total + x.detach()
        return x * box.count

    return step, lambda: (box.count, box.total)


def weak_reference(folder):
    target = torch.zeros(4)
    reference = weakref.ref(target)
    return lambda x: x + reference().add_(1), lambda: target


def a_queue(folder):
    waiting, done = queue.Queue(), queue.Queue()
    for number in range(9):
        waiting.put(number)

    def step(x):
        done.put(number := waiting.get())
        return x + number

    return step, lambda: (list(waiting.queue), list(done.queue))


def caches(folder):
    seen, calls = collections.deque(maxlen=2), []

    @functools.cache
    def scale():
        calls.append(1)
        return 2

    def step(x):
        seen.append(x.detach())
        return x * torch.compiler.disable(scale)() + sum(seen)

    return step, lambda: (list(seen), calls)


def hooks(folder):
    layer, log = nn.Linear(4, 4), []
    layer.register_forward_hook(lambda module, args, output: log.append(output.detach()))
    layer.weight.register_hook(lambda gradient: log.append(gradient.clone()))
    return layer, lambda: (log, layer.weight.grad)


def a_thread(folder):
    lock, log = threading.Lock(), []

    @torch.compiler.disable
    def step(x):
        with lock:
            worker = threading.Thread(target=log.append, args=[x.detach().clone()])
            worker.start()
            worker.join()
        return x - 1

    return step, lambda: (log, lock.locked())


def files(folder):
    (folder / "numbers").write_text("123456789")
    numbers = os.open(folder / "numbers", os.O_RDONLY)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)

    @torch.compiler.disable
    def step(x):
        os.write(log, digit := os.read(numbers, 1))
        with open(folder / "appended", "ab") as file:
            file.write(digit)
        return x + int(digit)

    def read():
        os.close(numbers), os.close(log)
        return sorted(list(each.read_bytes()) for each in folder.iterdir())

    return step, read


def shared_memory(folder):
    counter = torch.zeros(4).share_memory_()
    return lambda x: x * counter.add_(1).clone(), lambda: counter


def generators(folder):
    own, numbers = np.random.default_rng(0), iter(range(9))

    def step(x):
        return nn.functional.dropout(x) + random.random() + float(own.random()) + next(numbers)

    return step, lambda: (own.random(), random.random(), list(numbers), torch.get_rng_state())


PARTS = [slots, weak_reference, a_queue, caches, hooks, a_thread, files, shared_memory, generators]


def program(parts, folder, block, interrupt_at=None):
    """Three training steps, of which one may be interrupted. Gives all that they left behind."""
    folder.mkdir()
    torch.compiler.reset(), torch.manual_seed(0), random.seed(0)
    steps, readers = zip(*(part(folder) for part in parts), strict=True)
    weight, results, turn = nn.Parameter(torch.randn(4)), [], [0]

    @torch.compiler.disable
    def interrupt():
        if turn[0] == interrupt_at:
            raise KeyboardInterrupt

    def forward(x):
        x = steps[0](x * weight)
        interrupt()
        for step in steps[1:]:
            x = step(x).tanh()
        return x

    compiled = torch.compile(forward, backend="aot_eager")
    with contextlib.suppress(KeyboardInterrupt), block() as recording:
        for turn[0] in range(3):
            results.append(compiled(torch.randn(4)))
            results[-1].sum().backward()
    return (results, weight, weight.grad, [read() for read in readers]), recording


@pytest.mark.parametrize("seed", range(6))
def test_a_program_of_awkward_state_is_the_same_with_a_watch(seed, tmp_path):
    chance = random.Random(seed // 3)
    parts = chance.sample(PARTS, len(PARTS))[seed % 3 :: 3]  # Three seeds cover every part.
    interrupt_at = None if seed < 3 else seed % 3
    expected, _ = program(parts, tmp_path / "a", contextlib.nullcontext, interrupt_at)
    got, recording = program(parts, tmp_path / "b", wb.watch, interrupt_at)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert recording.verdict is None
    assert "own_error" not in {gap.kind for gap in recording.gaps}


def test_an_interrupt_anywhere_in_our_code_leaves_the_model_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    compiled, x = torch.compile(model, backend="eager"), torch.randn(3, 4)
    compiled(x)
    before = {name: (id(t), t.data_ptr()) for name, t in model.state_dict(keep_vars=True).items()}
    code, package = torch.export.export.__code__, os.path.dirname(wb.__file__)
    for countdown in (1, 5, 20, 60, 150):
        left, parent = [countdown], os.getpid()

        def interrupting(frame, event, _, left=left, parent=parent):
            left[0] -= frame.f_code.co_filename.startswith(package) and os.getpid() == parent
            if not left[0]:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt), wb.watch() as recording:
            sys.settrace(torch.compiler.disable(interrupting))
            try:
                compiled(x)
            finally:
                sys.settrace(None)
        assert recording.outcome == "incomplete"
    now = {name: (id(t), t.data_ptr()) for name, t in model.state_dict(keep_vars=True).items()}
    assert (now, torch.export.export.__code__) == (before, code)
    assert torch.is_grad_enabled()
    assert compiled(x).requires_grad


@pytest.mark.parametrize(
    ("owner", "name", "error", "kind"),
    [
        (copies.Copies, "copier", ZeroDivisionError("planted"), "own_error"),
        (graphs, "opaque_run", ZeroDivisionError("planted"), "own_error"),
        (copies.Copies, "copier", torch.OutOfMemoryError("CUDA out of memory"), "memory"),
    ],
)
def test_a_failure_of_ours_leaves_the_call_its_own_result(owner, name, error, kind, monkeypatch):
    def failing(*args, **kwargs):
        raise error

    monkeypatch.setattr(owner, name, failing)
    state = torch.zeros(2)
    with wb.watch() as recording:
        result = torch.compile(lambda x: x.add_(1) * 2, backend="eager")(state)
    assert (result.tolist(), state.tolist()) == ([2, 2], [1, 1])
    assert recording.outcome == "incomplete"
    (gap,) = (gap for gap in recording.gaps if gap.kind == kind)
    assert ("Traceback" in gap.text) == (kind == "own_error")


CALLS = []


@torch.library.custom_op("harmless::noted", mutates_args=())
def noted(x: torch.Tensor, keeps_count: bool) -> torch.Tensor:
    if keeps_count:
        CALLS.append(len(CALLS))
    return x + 1


noted.register_fake(lambda x, keeps_count: torch.empty_like(x))


@pytest.mark.parametrize(("keeps_count", "outcome"), [(False, "ok"), (True, "incomplete")])
def test_a_custom_operator_runs_again_only_if_it_has_no_side_effect(keeps_count, outcome):
    CALLS.clear()
    compiled = torch.compile(lambda x: noted(x, keeps_count) * 2, backend="aot_eager")
    with wb.watch() as recording:
        compiled(torch.ones(2))
    assert (len(CALLS), recording.outcome) == (keeps_count, outcome)
    assert ("changes `CALLS" in str(recording)) == keeps_count


def test_all_memory_is_freed_with_the_recording():
    def alive():
        gc.collect()
        tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter))
        return sum(not t.is_nested and t.shape == (41, 41) and not t.is_meta for t in tensors)

    def train():
        with wb.watch() as recording:
            model = nn.Sequential(nn.Linear(41, 41), nn.Tanh())
            torch.compile(model, backend="aot_eager")(torch.ones(41)).sum().backward()
        assert (recording.outcome, alive() > 0) == ("ok", True)

    train()
    torch.compiler.reset()
    assert alive() == 0


def test_the_locals_of_a_pass_are_freed_when_it_returns():
    """DDP's optimizer, for one, resets a flag in `__del__`."""
    freed = []

    def editing(module):
        guard = nn.Identity()
        weakref.finalize(guard, freed.append, True)
        module.graph.erase_node(module.graph.call_function(torch.zeros, (1,)))

    def backend(module, _):
        editing(module)
        freed.append("returned")
        return module

    gc.disable()
    try:
        with wb.watch():
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    finally:
        gc.enable()
    assert freed[:2] == [True, "returned"]


def test_the_child_does_not_free_the_programs_garbage():
    parent = os.getpid()

    class Session:
        def __del__(self):
            if os.getpid() != parent:
                os._exit(1)

    class Collecting(nn.Module):
        def forward(self, x):
            if os.getpid() != parent:
                gc.collect()
            return x.sin()

    gc.disable()
    try:
        cycle = Session()
        cycle.itself = cycle
        del cycle
        with wb.watch() as recording:
            torch.export.export(Collecting(), (torch.randn(3),))
    finally:
        gc.enable()
    assert [gap.kind for gap in recording.gaps] == ["unfinished"]
