"""The C functions that the loops call, and raw memory as they see it. Every pointer is an int64."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from google_crc32c import _crc32c
from llvmlite.binding import add_symbol
from numba import int32, int64, uint8, uint16, uint32
from numba.extending import intrinsic
from zstandard._cffi import ffi, lib as zstd

F = TypeVar("F", bound=Callable[..., Any])

CAN_ADVISE = hasattr(os, "RWF_NOWAIT")
"""Whether the system tells what is in its page cache, and takes word of what will be needed."""


def compiled(*arguments: Any, hold_gil: bool = False) -> Callable[[F], F]:
    """Compile a loop for these types. One that takes microseconds holds the GIL, which is slow to regain."""

    def compile_loop(loop: F) -> F:
        options: dict[str, Any] = {"nogil": not hold_gil, "error_model": "numpy"}
        try:
            dispatcher = numba.njit(cache=True, **options)(loop)
        except RuntimeError:  # no folder may be written, so each process compiles its own
            dispatcher = numba.njit(**options)(loop)
        dispatcher.compile(arguments)
        dispatcher.disable_compile()
        return cast(F, dispatcher)

    return compile_loop


def helper(function: F) -> F:
    """A function that only compiled loops call. It allocates nothing, so it counts no references."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(error_model="numpy", **options)(function))


def array_of(dtype: Any, ndim: int = 1) -> Any:
    """The type of a C-contiguous array."""
    return numba.types.Array(numba.from_dtype(dtype), ndim, "C")


def _pointer_to(item: Any) -> Callable[[int], Any]:
    """Gives a function from an address to the items there, which loops index without any check."""

    def convert(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    signature = cast(Any, numba.types.CPointer)(item)(int64)
    return cast(Callable[[int], Any], intrinsic(lambda _, at: (signature, convert)))


uint8_at, uint16_at, uint32_at, int64_at = map(_pointer_to, (uint8, uint16, uint32, int64))


def address(buffer: Any) -> int:
    """Where a contiguous buffer starts. The caller keeps it alive."""
    return int(ffi.cast("intptr_t", ffi.from_buffer(buffer)))


def new_decoder() -> tuple[int, object]:
    """The address of a zstd context, which lives as long as the object that comes with it."""
    context = ffi.gc(zstd.ZSTD_createDCtx(), zstd.ZSTD_freeDCtx)
    return int(ffi.cast("intptr_t", context)), context


def _bind(name: str, found: int, signature: Any) -> Callable[..., int]:
    """By name and not by address, or the compiled code could not be kept for the next process."""
    add_symbol(f"prefeat_{name}", found)
    return cast(Callable[..., int], numba.types.ExternalFunction(f"prefeat_{name}", signature))


def _from(library: ctypes.CDLL, name: str, signature: Any, *, present: bool = True) -> Callable[..., int]:
    found = getattr(library, name if present else "abort")
    return _bind(name, ctypes.cast(found, ctypes.c_void_p).value or 0, signature)


_libc = ctypes.CDLL(None)
memcpy = _from(_libc, "memcpy", int64(int64, int64, int64))
memset = _from(_libc, "memset", int64(int64, int32, int64))
pread = _from(_libc, "pread", int64(int32, int64, int64, int64))
preadv = _from(_libc, "preadv", int64(int32, int64, int32, int64))
preadv2 = _from(_libc, "preadv2", int64(int32, int64, int32, int64, int32), present=CAN_ADVISE)
fadvise = _from(_libc, "posix_fadvise", int32(int32, int64, int64, int32), present=CAN_ADVISE)
crc32c = _from(ctypes.CDLL(_crc32c.__file__), "crc32c_extend", uint32(uint32, int64, int64))
decompress = _bind(
    "decompress",
    int(ffi.cast("intptr_t", ffi.addressof(zstd, "ZSTD_decompressDCtx"))),
    int64(int64, int64, int64, int64, int64),
)
