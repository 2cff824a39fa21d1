"""Runs a numba kernel inside a compiled JAX program, on XLA's threads and on its buffers.

One handler serves all kernels through XLA's foreign function interface, whose structures
(xla/ffi/api/c_api.h) are read here as arrays of 64-bit words. A call's first operand names the
kernel and the number of parts, which the calling thread and its helpers claim in turn.
"""

import functools
import threading
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numba
import numpy as np
from jaxtyping import Array
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from gamp_jax.native.compiling import as_c_function, carray, intrinsic, jitted
from gamp_jax.programs import PREPARATIONS

_TARGET = "gamp_jax_kernel"
# Places of fields, in words: of the call frame, of a buffer, of the API, and of our shared state.
_EXTENSION, _API, _CONTEXT, _OPERAND_COUNT, _OPERANDS, _RESULTS = 1, 2, 3, 7, 9, 14
_DATA, _SHAPE = 3, 5
_DESTROY_ERROR, _SCHEDULE = 8, 17
_FRAME, _KERNEL, _PARTS, _CLAIMED, _FINISHED, _HOLDERS = range(6)
_VERSION = 3 << 32
"""Of the interface: 0.3."""

_WORD = types.int64
_KERNELS = np.zeros((256, 2), np.int64)
"""Each kernel's number and address, after rows for the helpers' entry and the handler. Programs
hold only numbers, so that one from JAX's cache is valid in another process."""
_COMPILED: list[Any] = []
_TABLE, _LOCK = "gamp_jax_kernels", threading.Lock()
_allocate = types.ExternalFunction("calloc", _WORD(_WORD, _WORD))
_free = types.ExternalFunction("free", types.void(_WORD))
_give_way = types.ExternalFunction("sched_yield", types.int32())


def call(kernel: Callable[..., None], parts: int, results: Any, *operands: Array) -> Any:
    """Run `kernel(frame, part, parts, first, second)` for each part.

    Its last two arguments are null pointers that give it the dtypes of the first two operands.
    `results` holds the shapes of what it fills in.
    """
    header = np.array([_registered(kernel, operands[0].dtype, operands[1].dtype), parts], np.int32)
    return jax.ffi.ffi_call(_TARGET, results, vmap_method="sequential")(header, *operands)


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(_WORD), generate


@intrinsic
def _table_address(_: Any) -> Any:
    """By its symbol, so that numba can cache the code."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table = ir.GlobalVariable(builder.module, ir.IntType(64), _TABLE)
        return builder.ptrtoint(table, ir.IntType(64))

    return _WORD(), generate


@intrinsic
def _add(_: Any, address: Any, amount: Any) -> Any:
    """Add to a word atomically, and return its old value."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = builder.inttoptr(values[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", word, values[1], "seq_cst")

    return _WORD(_WORD, _WORD), generate


@intrinsic
def _invoke(_: Any, address: Any, arguments: Any) -> Any:
    """Call a C function of words."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(arguments))
        function = builder.inttoptr(values[0], kind.as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return _WORD(_WORD, types.UniTuple(_WORD, len(arguments))), generate


@jitted
def _words(address: int) -> Any:
    return carray(_pointer(address), 512, np.int64)


@jitted
def buffer(frame: int, index: int) -> tuple[Any, Any]:
    """The data and the shape of an operand, or of a result: those are numbered on from them."""
    fields, index = _words(frame), index + 1
    given = fields[_OPERAND_COUNT]
    place = (
        _words(fields[_OPERANDS])[index]
        if index < given
        else _words(fields[_RESULTS])[index - given]
    )
    return _pointer(_words(place)[_DATA]), _words(_words(place)[_SHAPE])


@jitted
def _work(shared: int) -> None:
    state = _words(shared)
    while True:
        part = _add(shared + 8 * _CLAIMED, 1)
        if part >= state[_PARTS]:
            return
        _invoke(state[_KERNEL], (state[_FRAME], part, state[_PARTS], 0, 0))
        _add(shared + 8 * _FINISHED, 1)


@jitted
def _let_go(shared: int) -> None:
    if _add(shared + 8 * _HOLDERS, -1) == 1:
        _free(shared)


def _help(shared: int) -> None:
    """A helper that starts after the call has ended finds no part left, and reads no buffer."""
    _work(shared)
    _let_go(shared)


def _handle(frame: int) -> int:
    fields = _words(frame)
    if fields[_EXTENSION]:  # XLA asks once for the handler's version and traits.
        metadata = _words(_words(fields[_EXTENSION])[3])
        metadata[1], metadata[2], metadata[3], metadata[4] = 24, 0, _VERSION, 0
        return 0
    header, table = carray(buffer(frame, -1)[0], 2, np.int32), _words(_table_address())
    row, parts = 1, header[1]
    while table[2 * row] != header[0]:
        row += 1
    shared = _allocate(16, 8)
    state, request, api = _words(shared), _words(shared + 64), _words(fields[_API])
    state[_FRAME], state[_KERNEL], state[_PARTS] = frame, table[2 * row + 1], parts
    state[_HOLDERS] = parts
    for _ in range(parts - 1):
        request[0], request[2], request[3], request[4] = 40, fields[_CONTEXT], table[1], shared
        error = _invoke(api[_SCHEDULE], (shared + 64,))
        if error:  # The program has no threads.
            request[0], request[2] = 24, error
            _invoke(api[_DESTROY_ERROR], (shared + 64,))
            _let_go(shared)
    _work(shared)
    while _add(shared + 8 * _FINISHED, 0) < parts:
        _give_way()
    _let_go(shared)
    return 0


@functools.cache
def _registered(kernel: Callable[..., None], *dtypes: Any) -> int:
    """The number of `kernel` for these dtypes, compiled and entered in the table."""
    number = zlib.crc32(f"{kernel.__name__}{dtypes}".encode()) >> 1
    pointers = [types.CPointer(numba.from_dtype(dtype)) for dtype in dtypes]
    with _LOCK:
        if not _COMPILED:
            binding.add_symbol(_TABLE, _KERNELS.ctypes.data)
            _enter(0, as_c_function(_help, types.void(_WORD)))
            handler = _enter(0, as_c_function(_handle, _WORD(_WORD)))
            jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.ctypes), "cpu")
        _enter(number, as_c_function(kernel, types.void(_WORD, _WORD, _WORD, *pointers)))
        PREPARATIONS.setdefault(_TARGET, []).append(functools.partial(_registered, kernel, *dtypes))
    return number


def _enter(number: int, function: Any) -> Any:
    _KERNELS[len(_COMPILED)] = number, function.address
    _COMPILED.append(function)
    return function
