"""Copies large fields into their slots with non-temporal stores, which bypass the CPU's caches.

An ordinary store first reads its cache line from memory, and the line then displaces the dataset's
own data. Both are wasted on a slot, which is next read some batches later and by another process.

libc's `memcpy` uses such stores only for a single copy that is about as large as the last cache,
and neither NumPy nor torch offers them. Tenure has no compiled part, so the loop is given here as
machine code. Other processors, and systems that forbid executable memory, get `memmove`.
"""

import ctypes
import functools
import mmap
import platform
import sys
from collections.abc import Callable

from tenure.data.slots import memory

WORTHWHILE_FROM_BYTES = 1 << 17
_LINE_BYTES = 64
# The function takes a target (rdi), a source (rsi) and a size (rdx), as the System V ABI passes
# them. The target is aligned to a cache line, and the size is one or more whole lines.
_X86_64_CODE = bytes.fromhex(
    "f3 0f 1e fa"  # endbr64
    "0f 10 06"  # again: movups xmm0, [rsi]
    "0f 10 4e 10"  # movups xmm1, [rsi + 16]
    "0f 10 56 20"  # movups xmm2, [rsi + 32]
    "0f 10 5e 30"  # movups xmm3, [rsi + 48]
    "0f 2b 07"  # movntps [rdi], xmm0
    "0f 2b 4f 10"  # movntps [rdi + 16], xmm1
    "0f 2b 57 20"  # movntps [rdi + 32], xmm2
    "0f 2b 5f 30"  # movntps [rdi + 48], xmm3
    "48 83 c6 40"  # add rsi, 64
    "48 83 c7 40"  # add rdi, 64
    "48 83 ea 40"  # sub rdx, 64
    "75 d4"  # jnz again
    "0f ae f8"  # sfence, so that other cores see the data before they hear that it is there
    "c3"  # ret
)
# The call keeps the GIL, so that no other thread can free the source meanwhile.
_Function = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def copy(target: int, source: int, size_bytes: int) -> None:
    """Copies bytes from one address to another. The two ranges must not overlap."""
    head = min(-target % _LINE_BYTES, size_bytes)
    tail = (size_bytes - head) % _LINE_BYTES
    if head:
        ctypes.memmove(target, source, head)
    if lines_bytes := size_bytes - head - tail:
        line_copier()(target + head, source + head, lines_bytes)
    if tail:
        ctypes.memmove(target + size_bytes - tail, source + size_bytes - tail, tail)


@functools.cache
def line_copier() -> Callable[[int, int, int], object]:
    """Returns the function that copies whole cache lines. Its page stays mapped for good."""
    if platform.machine() != "x86_64" or sys.maxsize < 1 << 32:
        return ctypes.memmove
    try:
        address = memory.map_range(mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        ctypes.memmove(address, _X86_64_CODE, len(_X86_64_CODE))
        memory.make_executable(address, mmap.PAGESIZE)
    except OSError:
        return ctypes.memmove
    return _Function(address)
