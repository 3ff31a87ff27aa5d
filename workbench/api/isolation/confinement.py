"""Cutting a child process off from all that it shares with the user's program."""

import ctypes
import errno
import fcntl
import mmap
import os
import platform
import signal
import stat
import struct
import sys
from pathlib import Path
from typing import Any

_MOST_SHARED_BYTES = 2**31
_WRITES, _CHANGES = os.O_WRONLY | os.O_RDWR, os.O_CREAT | os.O_TRUNC | os.O_APPEND
_DEVICE_FILES = ("null", "nvidia*", "dxg", "kfd", "dri")  # In /dev: CUDA's, WSL's and ROCm's.
# For each processor: its number for seccomp, the argument that holds the flags of each `open`, and
# the system calls that change a file, reach another process or the network, or start a program.
_SYSTEM_CALLS = {
    "x86_64": (
        0xC000003E,
        {2: 1, 257: 2},
        (
            *(76, *range(82, 89), *range(90, 95), 132, 133, 235, *range(258, 262)),  # Files.
            *(*range(263, 267), 268, 280, 316, 188, 189, 190, 197, 198, 199, 73),
            *(41, 42, 29, 30, 65, 69, 70, 220, 240),  # Sockets and System V.
            *(59, 322, 62, 129, 200, 234, 101, 311),  # Processes.
        ),
    ),
    "aarch64": (
        0xC00000B7,
        {56: 2},
        (
            *(*range(32, 39), 45, *range(52, 56), 88, 276, 5, 6, 7, 14, 15, 16),
            *(198, 203, 180, 188, 189, 192, 193, 194, 196),
            *(221, 281, 129, 130, 131, 138, 117, 271),
        ),
    ),
}
_ON_EVERY_PROCESSOR = (424, 425, 437, 452)  # pidfd_send_signal, io_uring, openat2 and fchmodat2.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06  # BPF's instructions.
_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.EPERM
_SET_DEATH_SIGNAL, _SET_SECCOMP, _SET_NO_NEW_PRIVILEGES, _FILTER, _MAP_FIXED = 1, 22, 38, 2, 0x10
_NEW_RULES, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's system calls.
_ASK_VERSION, _PATH_BENEATH, _WRITE_FILE = 1, 1, 2


def can_confine() -> bool:
    return sys.platform == "linux" and platform.machine() in _SYSTEM_CALLS


def _libc(name: str, *args: Any) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_long if name == "mmap" else ctypes.c_int
    result = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def die_with_parent() -> None:
    _libc("prctl", _SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def detach_files(keep: int) -> None:
    """Point every open file at the null device. One that is only read gets an offset of its own."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for name in os.listdir("/proc/self/fd"):
        file, link = int(name), f"/proc/self/fd/{name}"
        if file in (keep, nowhere) or not os.path.lexists(link):
            continue
        is_read = not fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
        if is_read and stat.S_ISREG(os.fstat(file).st_mode) and os.access(link, os.R_OK):
            own = os.open(link, os.O_RDONLY)
            os.lseek(own, os.lseek(file, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, file)
            os.close(own)
        else:
            os.dup2(nowhere, file)
    # A notebook's streams have sockets and threads of their own.
    sys.stdin, sys.stdout, sys.stderr = (open(nowhere, m, closefd=False) for m in "rww")  # noqa: SIM115


def detach_memory() -> None:
    """Put a private copy in the place of each mapping through which a write would get out."""
    rows = (line.split() for line in Path("/proc/self/maps").read_text("latin-1").splitlines())
    shared = (row[0].split("-") for row in rows if row[1][1] == "w" and row[1][3] == "s")
    spans = [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in shared]
    if sum(size for _, size in spans) > _MOST_SHARED_BYTES:
        raise OSError(f"the program has over {_MOST_SHARED_BYTES >> 30} GiB of shared memory")
    for start, size in spans:
        data = bytes((ctypes.c_char * size).from_address(start))
        flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        _libc("mmap", start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        ctypes.memmove(start, data, size)


def can_allow_devices() -> bool:
    """Whether the kernel has Landlock, which tells files apart by path. Seccomp cannot."""
    try:
        return _libc("syscall", _NEW_RULES, 0, 0, _ASK_VERSION) > 0
    except OSError:
        return False


def _refuse_writes_except_to_devices() -> None:
    rules = _libc("syscall", _NEW_RULES, struct.pack("Q", _WRITE_FILE), 8, 0)
    for path in (path for name in _DEVICE_FILES for path in Path("/dev").glob(name)):
        file = os.open(path, os.O_PATH)
        _libc("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", _WRITE_FILE, file), 0)
        os.close(file)
    _libc("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def refuse_side_effects(allows_devices: bool = False) -> None:
    """From here on the kernel refuses them, to native code too, in all that this thread starts.

    A GPU's driver opens its device files for writing whenever it maps memory, not only at first.
    """
    _libc("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    if allows_devices:
        _refuse_writes_except_to_devices()
    flags = _CHANGES if allows_devices else _CHANGES | _WRITES
    processor, opens, refused = _SYSTEM_CALLS[platform.machine()]
    code = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, processor), (_RETURN, 0, 0, _REFUSE)]
    code.append((_LOAD, 0, 0, 0))
    for number in (*refused, *_ON_EVERY_PROCESSOR):
        code += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _REFUSE)]
    for number, position in opens.items():
        code += [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, 16 + 8 * position)]
        code += [(_IF_ANY_BIT, 0, 1, flags), (_RETURN, 0, 0, _REFUSE), (_RETURN, 0, 0, _ALLOW)]
    code.append((_RETURN, 0, 0, _ALLOW))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
    header = struct.pack("HP", len(code), ctypes.addressof(program))
    _libc("prctl", _SET_SECCOMP, _FILTER, ctypes.c_char_p(header), 0, 0)
    sys.addaudithook(_refuse_named_pipes)


def _refuse_named_pipes(event: str, args: tuple[Any, ...]) -> None:
    """Reading from one takes the data away from the program."""
    if event == "open" and isinstance(args[0], str) and Path(args[0]).is_fifo():
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), args[0])
