"""The hooks that record each graph that Dynamo hands to a backend, and each call of it."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench import _torch
from workbench.errors import Raised, innermost_error, raise_if_ours
from workbench.execution.hazards import CALL_OBSERVERS, Site
from workbench.execution.randomness import RandomState
from workbench.execution.scenario import current_autocast
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.run import Run, Slot, opaque_run
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.as_traced import AsTraced
from workbench.integrations.inductor.compiled import (
    backend_name,
    backend_of,
    compiled_graphs,
    function_of_graph,
)
from workbench.integrations.inductor.generated import generated_code
from workbench.integrations.inductor.graph_records import Exchange, GraphCall, GraphCompile
from workbench.integrations.inductor.hooks import Hooks
from workbench.integrations.inductor.kernels import padded_buffers
from workbench.integrations.inductor.recorder import InductorRecorder
from workbench.integrations.inductor.settings import Settings, cache_hits, changed_settings
from workbench.recording.hooks.copies import Copies, has_own_data
from workbench.recording.hooks.gradient_tap import GradientTap
from workbench.recording.intercept import announced, intercepted, shielded
from workbench.recording.tracebacks import compiler_error
from workbench.tensors.comparison import equal
from workbench.tensors.values import has_grad_fn, map_tensors, tensors_in
from workbench.watching.judging import hint_of

_NOTHING = contextlib.nullcontext()


class GraphWatcher:
    """The interceptions around Dynamo's backend and around the code that it returns.

    In a private compile, a graph that fails is run eagerly, so that those after it are reached.
    """

    def __init__(
        self, api: SimpleNamespace, hooks: Hooks, copies: Copies, is_on: Callable[[], bool]
    ) -> None:
        self._api, self._hooks, self._copies, self._is_on = api, hooks, copies, is_on
        self._local = threading.local()
        self._by_number: dict[Any, GraphCompile] = {}  # Inductor's `graph_id`.
        self._codes: dict[int, tuple[Any, str]] = {}  # Generated code, and its direction.
        self._taps = weakref.WeakSet[GradientTap]()
        self._repeats: list[Any] = []  # Hooks on autograd graphs that outlived a backward pass.
        self.is_private = self.has_repeated_backward = False
        self.after_backward: Callable[[GraphCall], None] = lambda _: None
        self.on_stray: Callable[[], None] = lambda: None
        self.strays: list[GraphCall] = []  # First calls of graphs outside any checked call.

    def install(self, stack: contextlib.ExitStack, finds_earlier: bool) -> None:
        self._stack = stack
        wrappers: dict[str, Callable[..., Any]] = {
            "call_backend": self._compile,
            "install": self._install,
            "compile_part": self._compile_part,
            "compile_fx": self._inductor,
            "compile_fx_inner": self._generate,
            "call_code": self._call_code,
        }
        for key, wrapper in wrappers.items():
            stack.enter_context(intercepted(getattr(self._api, key), shielded(wrapper)))
        settings = Settings.current(self._api)
        for function in compiled_graphs(self._api) if finds_earlier else ():
            record = GraphCompile(None, settings, is_earlier=True)
            self.intercept_untraced(function, functools.partial(self._call_graph, record))
        stack.callback(self._codes.clear)
        stack.callback(self._close_taps)

    def _await_repeat(self, nodes: Iterable[Any]) -> None:
        @torch.compiler.disable
        def note(_: Any) -> None:
            self.has_repeated_backward = True

        self._repeats = [each for each in self._repeats if each.hooks_dict_ref() is not None]
        self._repeats += [node.register_prehook(note) for node in nodes]

    def _close_taps(self) -> None:
        for handle in self._repeats:
            handle.remove()
        for tap in self._taps:
            tap.close()

    def intercept_untraced(self, function: Any, wrapper: Callable[..., Any]) -> None:
        """Intercept a function that runs while Dynamo is on, and keep Dynamo out of the hook."""
        self._stack.enter_context(intercepted(function, torch.compiler.disable(shielded(wrapper))))
        self._api.skip_code(function.__code__)

    @property
    def sink(self) -> list[GraphCall] | None:
        """Where this thread's graph calls go. Without one, only first calls are kept."""
        return getattr(self._local, "sink", None)

    @sink.setter
    def sink(self, calls: list[GraphCall] | None) -> None:
        self._local.sink = calls

    @property
    def compiling(self) -> GraphCompile | None:
        return getattr(self._local, "compiling", None)

    def _compile(self, run: Any, output: Any, module: GraphModule, examples: Any) -> Any:
        self._local.compiled = None
        is_helper = output.export or internals.is_helper_compile(self._api)
        if AsTraced.current and not is_helper:
            return AsTraced.current(module, examples)
        if self.compiling or is_helper or not self._is_on():
            with self._hooks.following(None):
                return run(output, module, examples)
        backend = backend_of(self._api, output)
        return self.compiled(backend, module, examples, functools.partial(run, output))

    def compiled(self, backend: Any, module: GraphModule, examples: Any, compile_: Any) -> Any:
        record = GraphCompile(backend, Settings.current(self._api), InductorRecorder(module))
        held = named_tensors(module).items()
        record.held = weakref.WeakValueDictionary({p: t for p, t in held if _can_be_copied(t)})
        name, hits = backend_name(backend), cache_hits(self._api)
        self._local.compiling, record.forward.doing = record, name
        try:
            with self._hooks.following(record.forward), announced(Site("whole", name)):
                compiled = compile_(module, examples)
        except Exception as error:
            if internals.steers_dynamo(self._api, error):
                raise
            if self.is_private:  # In the user's compile, `shielded` keeps our errors out.
                raise_if_ours(error)
            _note_failure(record, record.forward, "forward", error)
            if not self.is_private:
                self._begin_call(record, list(map(hint_of, examples)))
                raise
            compiled = _eager(record.forward)
        finally:
            self._local.compiling = None
        record.cache = _cache_hit_since(self._api, hits)
        self._local.compiled = record
        return compiled

    def call_latest(self, compiled: Any, *inputs: Any) -> Any:
        """Call what this thread has just compiled, as Dynamo's bytecode would."""
        return self._call_graph(self._local.compiled, compiled, *inputs)

    def _install(self, run: Any, output: Any, name: str, value: Any) -> None:
        """Hook a compiled graph as Dynamo stores it in the global that its bytecode calls."""
        record = getattr(self._local, "compiled", None)
        if record and name.startswith("__compiled_fn"):
            self._local.compiled = None
            function = function_of_graph(value)
            self.intercept_untraced(function, functools.partial(self._call_graph, record))
        run(output, name, value)

    def _compile_part(self, run: Any, *args: Any) -> Any:
        if record := self.compiling:
            record.is_split = True
        with self._hooks.following(None):
            return run(*args)

    def _inductor(self, run: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Note Inductor's settings. With options, `compile_fx` comes here twice."""
        record = self.compiling
        if record and self._hooks.recorder and record.forward.is_copied_as(module):
            record.config = changed_settings(self._api.config)
            record.forward.move_to(module, record.forward.doing)
            record.forward.doing = "aot_autograd"
        elif record:  # A part of the graph, which the user's own backend has split off.
            with self._hooks.following(None):
                return run(module, *args, **kwargs)
        return run(module, *args, **kwargs)

    def _generate(self, run: Any, module: GraphModule, *args: Any, **kw: Any) -> Any:
        generate = functools.partial(run, module, *args, **kw)
        if kw.get("is_backward"):
            record = self._by_number.get(kw.get("graph_id"))
            return self._generate_backward(record, module, generate) if record else generate()
        record, recorder = self.compiling, self._hooks.recorder
        if record is None or recorder is None or record.config is None or recorder.has_ended:
            return generate()
        self._by_number[kw.get("graph_id")] = record
        if recorder.level == "joint":
            recorder.move_to(module, "partition", "forward")
        elif recorder.level == "dynamo":  # The joint passes are switched off.
            recorder.move_to(module, "aot_autograd", "aten")
        else:
            recorder.move_to(module, "before_compile_fx_inner")
        recorder.doing = "inductor"
        with generated_code(self._api) as recorder.generated:
            return self._noted(generate(), "forward")

    def _generate_backward(self, record: GraphCompile, module: GraphModule, generate: Any) -> Any:
        recorder = record.backward = InductorRecorder(module, "backward")
        recorder.doing, hits = "inductor", cache_hits(self._api)
        record.errors.pop("backward", None)
        try:
            with (
                self._hooks.following(recorder),
                announced(Site("whole", "inductor")),
                generated_code(self._api) as recorder.generated,
            ):
                code = generate()
        except Exception as error:
            _note_failure(record, recorder, "backward", error)
            if not self.is_private:
                raise
            eager = _eager(recorder)

            def code(inputs: list[Any]) -> Any:
                return eager(*inputs)

            vars(code)["_boxed_call"] = True
        record.cache = record.cache or _cache_hit_since(self._api, hits)
        return self._noted(code, "backward")

    def _noted(self, code: Any, direction: str) -> Any:
        """Remember generated code, and hook it if it is a plain function.

        A graph without calls gets one. Other code objects must stay as they are, since the caches
        pickle them.
        """
        self._codes[id(code)] = code, direction
        if hasattr(code, "__code__"):
            call = functools.partial(self._run_code, code)
            self._stack.enter_context(intercepted(code, shielded(call)))
        return code

    def _call_code(self, run: Any, code: Any, inputs: list[Any]) -> Any:
        return self._run_code(code, functools.partial(run, code), inputs)

    def _run_code(self, code: Any, run: Any, inputs: list[Any]) -> Any:
        """Run generated code, and keep its inputs and results. It empties the input list."""
        _, direction = self._codes.get(id(code), (None, ""))
        call: GraphCall | None = getattr(self._local, "call", None)
        if direction == "backward":
            call = getattr(self._local, "backward", lambda: None)()
            if call and _torch.running_autograd_number() not in call.autograd_nodes:
                call = None
        if call is None or not direction or getattr(call, direction):
            return run(inputs)
        given, exchange = tuple(inputs), self._exchange(inputs, {})
        setattr(call, direction, exchange)
        if direction == "backward":  # It may use its saved inputs as scratch space.
            given = ()
        with padded_buffers(code) if self.is_private else contextlib.nullcontext():
            return self._run(exchange, given, lambda: run(inputs), call.graph)

    def _exchange(self, inputs: Sequence[Any], held: Mapping[str, Tensor]) -> Exchange:
        devices, copy = {t.device for t in tensors_in(list(inputs))}, self._copies.copier()
        copied, state = map_tensors(copy, tuple(inputs)), {p: copy(t) for p, t in held.items()}
        return Exchange(tuple(copied), RandomState.current(devices, only_torch=True), state)

    def _begin_call(self, record: GraphCompile, inputs: Sequence[Any]) -> GraphCall | None:
        sink = self.sink
        is_wanted = sink is not None or not record.was_called
        if not (is_wanted and self._is_on()) or _torch.is_capturing():
            return None
        if not all(_can_be_copied(tensor) for tensor in tensors_in(list(inputs))):
            return None
        grad = torch.is_grad_enabled()
        needs_grad = tuple(grad and isinstance(v, Tensor) and v.requires_grad for v in inputs)
        exchange = self._exchange(inputs, record.held)
        call = GraphCall(
            record,
            exchange,
            current_autocast(),
            grad,
            needs_grad,
            _torch.current_precision(),
            not record.was_called,
        )
        record.was_called = True
        if sink is None:
            self.strays.append(call)
            self.on_stray()
        else:
            sink.append(call)
        return call

    def _call_graph(self, record: GraphCompile, run: Any, *inputs: Any) -> Any:
        if AsTraced.current:
            live = record.module and copy_module(record.module, record.swap(record.held))
            return AsTraced.current.run(live, *inputs)
        outer, call = getattr(self._local, "call", None), self._begin_call(record, inputs)
        self._local.call, first = call, _torch.next_node_number()
        try:
            if call is None:
                with announced(_site_of(record)) if CALL_OBSERVERS else _NOTHING:
                    return run(*inputs)
            if any(call.needs_grad):
                call.tap = GradientTap(_by_slot("input", inputs), self._copies, self._await_repeat)
            outputs = self._run(call.whole, inputs, lambda: run(*inputs), record)
        finally:
            self._local.call = outer
        call.differentiable = tuple(
            has_grad_fn(each) or any(each is given for given in inputs) for each in outputs or ()
        )
        if call.tap:
            # Autograd may run the nodes on a thread of its own.
            entered = functools.partial(setattr, self._local, "backward", weakref.ref(call))
            call.tap.listen(
                _by_slot("output", outputs or ()), entered, lambda: self.after_backward(call)
            )
            self._taps.add(call.tap)
        call.autograd_nodes = range(first, _torch.next_node_number())
        return outputs

    def _run(self, exchange: Exchange, inputs: Any, run: Any, record: GraphCompile) -> Any:
        try:
            with announced(_site_of(record)):
                outputs = run()
        except Exception as error:
            exchange.called = Run({}, {}, error=Raised.of(error))
            raise
        now = RandomState.current({t.device for t in tensors_in(exchange.inputs)}, only_torch=True)
        exchange.drew = not equal(now.of_torch, exchange.random_state.of_torch)
        copy = self._copies.copier()
        state = {Slot("input", i): value for i, value in enumerate(map_tensors(copy, inputs))}
        state |= {Slot("attribute", p): copy(t) for p, t in record.held.items() if exchange.held}
        exchange.called = opaque_run(map_tensors(copy, tuple(outputs or ())), state)
        return outputs


def _can_be_copied(tensor: Tensor) -> bool:
    return has_own_data(tensor) and _torch.has_memory(tensor)


def _by_slot(kind: Any, values: Sequence[Any]) -> dict[Slot, Tensor]:
    return {Slot(kind, i): value for i, value in enumerate(values) if isinstance(value, Tensor)}


def _site_of(record: GraphCompile) -> Site:
    """The site to blame if the process dies in a graph's compiled code."""
    return Site("whole", backend_name(record.backend), "code")


def _cache_hit_since(api: SimpleNamespace, hits: dict[str, int]) -> str | None:
    return next((key for key, now in cache_hits(api).items() if now > hits[key]), None)


def _eager(recorder: InductorRecorder) -> Callable[..., Any]:
    """A function that runs the graph as it was before any pass."""

    def call(*inputs: Any) -> Any:
        module = copy_module(recorder.frames[0].module, lambda tensor: tensor)
        return torch.fx.Interpreter(module).run(*inputs, enable_io_processing=False)

    return call


def _note_failure(
    record: GraphCompile, recorder: InductorRecorder, direction: str, error: BaseException
) -> None:
    error = innermost_error(error)
    is_backend = recorder.doing == backend_name(record.backend) and not recorder.phases
    if "post_grad" in recorder.phases or is_backend:
        record.errors[direction] = compiler_error(error)
    else:
        recorder.fail(error)
    recorder.has_failed = True
