"""The lock that Dynamo holds for the whole of a compile."""

import sys


def abandon_compile() -> None:
    """Let other threads compile, although this one is in a compile that it will never finish."""
    dynamo = sys.modules.get("torch._dynamo.convert_frame")
    while dynamo and dynamo.compile_lock._is_owned():
        dynamo.compile_lock.release()
