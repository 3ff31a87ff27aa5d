"""Reading the settings of Dynamo, AOTAutograd and Inductor, and changing them for a while."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

_NO_SHAPE_FILES = {"automatic_dynamic_local_pgo": False, "automatic_dynamic_remote_pgo": False}


def _values(config: Any) -> dict[str, Any]:
    """All settings by name, without the deep copy of the user's passes in `get_config_copy`."""
    entries = config._config.items()
    return {
        key: getattr(config, key)
        for key, entry in entries
        if entry.alias is None and not getattr(entry, "deprecated", False)
    }


def has_setting(config: Any, key: str) -> bool:
    return key in config._config


def changed_settings(config: Any) -> dict[str, Any]:
    defaults = config._config
    return {k: v for k, v in _values(config).items() if not _same(v, defaults[k].default)}


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and a == b)


@dataclass(frozen=True)
class Settings:
    """The configuration of Dynamo, AOTAutograd and Inductor."""

    dynamo: dict[str, Any]
    aot_autograd: dict[str, Any]
    inductor: dict[str, Any]

    @classmethod
    def current(cls, api: SimpleNamespace) -> "Settings":
        return cls(_values(api.dynamo_config), _values(api.aot_config), _values(api.config))

    @contextlib.contextmanager
    def restored(self, api: SimpleNamespace) -> Iterator[None]:
        configs = api.dynamo_config, api.aot_config, api.config
        values = self.dynamo, self.aot_autograd, self.inductor
        with contextlib.ExitStack() as stack:
            for config, saved in zip(configs, values, strict=True):
                other = {k: v for k, v in saved.items() if not _same(v, getattr(config, k))}
                stack.enter_context(config.patch(other))
            yield


@contextlib.contextmanager
def without_shape_history(api: SimpleNamespace) -> Iterator[None]:
    """Make Dynamo forget which sizes it has seen to vary, since it makes those dynamic."""
    with (
        mock.patch.object(api.shape_history, "_CODE_STATE", None),
        api.dynamo_config.patch(_NO_SHAPE_FILES),
    ):
        yield


@contextlib.contextmanager
def in_a_child(api: SimpleNamespace) -> Iterator[None]:
    """Let Dynamo trace in a child, which was forked with its lock held and may write no file."""
    api.compile_lock._at_fork_reinit()
    with api.dynamo_config.patch(_NO_SHAPE_FILES):
        yield


@contextlib.contextmanager
def graph_caches_off(api: SimpleNamespace) -> Iterator[None]:
    """Switch off the caches whose hits skip every pass. Built kernels stay cached."""
    with (
        api.config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        api.aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        forced_on = (  # An environment variable outranks a patch.
            api.config.fx_graph_cache
            or api.config.fx_graph_remote_cache
            or api.aot_config.enable_autograd_cache
            or api.aot_config.enable_remote_autograd_cache
        )
        with api.config.patch({"force_disable_caches": True} if forced_on else {}):
            yield


def cache_hits(api: SimpleNamespace) -> dict[str, int]:
    """The hits of each graph cache so far, by the setting that switches it on."""
    counters = api.counters
    return {
        "enable_autograd_cache": counters.get("aot_autograd", {}).get("autograd_cache_hit", 0),
        "fx_graph_cache": counters.get("inductor", {}).get("fxgraph_cache_hit", 0),
    }


@contextlib.contextmanager
def dynamo_restored(api: SimpleNamespace) -> Iterator[None]:
    """Make Dynamo forget what the block compiles, but for functions that the user has compiled."""

    def seen() -> list[Any]:
        return [code for reference in api.seen_code.seen if (code := reference())]

    in_use = {id(code): code for code in seen() if api.cache_entries(code)}
    most = max((len(api.cache_entries(code)) for code in in_use.values()), default=0)
    try:
        with api.dynamo_config.patch(recompile_limit=api.dynamo_config.recompile_limit + most):
            yield
    finally:
        with api.compile_lock:
            for code in seen():
                if id(code) not in in_use:
                    api.reset_code(code)
