"""The bridge that runs a numba kernel in a compiled JAX program, on XLA's threads and buffers.

One handler serves all kernels through XLA's foreign function interface, whose structures
(xla/ffi/api/c_api.h) are read here as arrays of 64-bit words, at the places in `ffi_layout`. A
call's first operand names the kernel and the number of parts, which the calling thread and its
helpers claim in turn.
"""

import functools
import threading
import zlib
from collections.abc import Callable

import jax
import numba
import numpy as np
from jaxtyping import Array
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing.templates import Signature

from gamp_jax._backend.cpu import ffi_layout as xla
from gamp_jax._backend.cpu.kernel_cache import as_c_function, carray, intrinsic, jitted
from gamp_jax._backend.program_cache_on_disk import PREPARATIONS

Pointer = object
"""A `Pointer` is a C pointer, which exists only in code that numba compiles."""
Kernel = Callable[[int, int, int, Pointer, Pointer], bool]
"""`call` says what a `Kernel` takes and returns."""
_Intrinsic = tuple[Signature, Callable[..., object]]
"""numba takes an intrinsic as its signature, and a function that emits its LLVM code."""

_TARGET = "gamp_jax_kernel"
# Places of fields, in words, of the state that a call's threads share.
_FRAME, _KERNEL, _PARTS, _CLAIMED, _FINISHED, _FAILED, _HOLDERS = range(7)
_VERSION = xla.MAJOR | xla.MINOR << 32
_INT = 2**32 - 1
"""This mask keeps a C int, which shares its word with padding or with the next field."""

_WORD = types.int64
_ROWS = 256
_KERNELS = np.zeros((_ROWS, 2), np.int64)
"""This table has a row with each kernel's number and address.

Its first row has the addresses of `_MESSAGES` and of the helpers' entry. Programs hold only
numbers, so that a stored one is valid in another process.
"""
_MESSAGE_BYTES = 128
_MESSAGES = np.array(
    [
        "A kernel of gamp_jax could not allocate memory.",
        "This program calls a kernel of gamp_jax that the process has not loaded.",
        "This version of XLA calls the kernels of gamp_jax in a way that they do not know.",
    ],
    f"S{_MESSAGE_BYTES}",
)
_NO_MEMORY, _NO_KERNEL, _UNKNOWN_CALL = range(3)
_COMPILED: list[CFunc] = []
_TABLE, _LOCK = "gamp_jax_kernels", threading.Lock()
_allocate = types.ExternalFunction("calloc", _WORD(_WORD, _WORD))
_free = types.ExternalFunction("free", types.void(_WORD))
_give_way = types.ExternalFunction("sched_yield", types.int32())


def call(kernel: Kernel, parts: int, result: jax.ShapeDtypeStruct, *operands: Array) -> Array:
    """Return the array, shaped as `result`, that a kernel fills in on up to `parts` threads.

    Each part runs `kernel(frame, part, parts, first, second)`, which finds the `operands` and the
    result by `buffer(frame, index)`. The last two arguments are null pointers that give it the
    dtypes of the first two operands. It returns True, since numba turns a failed allocation into a
    return value of False.
    """
    header = np.array([_registered(kernel, operands[0].dtype, operands[1].dtype), parts], np.int32)
    return jax.ffi.ffi_call(_TARGET, result, vmap_method="sequential")(header, *operands)


@intrinsic
def _pointer(_: object, address: types.Type) -> _Intrinsic:
    """Turn an integer address into a C pointer."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: tuple[ir.Value, ...],
    ) -> object:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(_WORD), generate


@intrinsic
def _table_address(_: object) -> _Intrinsic:
    """Return the address of `_KERNELS`, found by its symbol so that numba can cache the code."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: tuple[ir.Value, ...],
    ) -> object:
        table = ir.GlobalVariable(builder.module, ir.IntType(64), _TABLE)
        return builder.ptrtoint(table, ir.IntType(64))

    return _WORD(), generate


@intrinsic
def _scratch(_: object) -> _Intrinsic:
    """Return the address of 8 words on the caller's stack."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: tuple[ir.Value, ...],
    ) -> object:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.IntType(64), 8), ir.IntType(64))

    return _WORD(), generate


@intrinsic
def _add(_: object, address: types.Type, amount: types.Type) -> _Intrinsic:
    """Add to a word atomically, and return its old value."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: tuple[ir.Value, ...],
    ) -> object:
        word = builder.inttoptr(values[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", word, values[1], "seq_cst")

    return _WORD(_WORD, _WORD), generate


@intrinsic
def _invoke(_: object, address: types.Type, arguments: types.UniTuple) -> _Intrinsic:
    """Call the C function at `address` with a tuple of 64-bit words, and return its word."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: tuple[ir.Value, ...],
    ) -> object:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(arguments))
        function = builder.inttoptr(values[0], kind.as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return _WORD(_WORD, types.UniTuple(_WORD, len(arguments))), generate


@jitted
def _words(address: int | np.ndarray) -> np.ndarray:
    """Return the memory at `address` as 64-bit words, enough of them to cover `_KERNELS`."""
    return carray(_pointer(address), 512, np.int64)


@jitted
def buffer(frame: int, index: int) -> tuple[Pointer, np.ndarray]:
    """Return the data and the shape of the operand with this `index` in XLA's call `frame`.

    The results are numbered on from the operands, and −1 is the header that names the kernel.
    """
    fields, index = _words(frame), index + 1
    given = fields[xla.OPERAND_COUNT]
    place = (
        _words(fields[xla.OPERANDS])[index]
        if index < given
        else _words(fields[xla.RESULTS])[index - given]
    )
    return _pointer(_words(place)[xla.DATA]), _words(_words(place)[xla.SHAPE])


@jitted
def _work(shared: int) -> None:
    """Claim and run parts of a call until none is left. `shared` is the address of its state."""
    state = _words(shared)
    while True:
        part = _add(shared + 8 * _CLAIMED, 1)
        if part >= state[_PARTS]:
            return
        if not _invoke(state[_KERNEL], (state[_FRAME], part, state[_PARTS], 0, 0)):
            _add(shared + 8 * _FAILED, 1)
        _add(shared + 8 * _FINISHED, 1)


@jitted
def _let_go(shared: int) -> None:
    """Give up one thread's hold on a call's `shared` state, which the last holder frees."""
    if _add(shared + 8 * _HOLDERS, -1) == 1:
        _free(shared)


def _help(shared: int) -> None:
    """Work on a call from one of XLA's other threads.

    A helper that starts after the call has ended finds no part left, and reads no buffer.
    """
    _work(shared)
    _let_go(shared)


@jitted
def _ask(frame: int, function: int, arguments: tuple[int, ...]) -> int:
    """Call the function at this place of XLA's interface, with a word for each argument."""
    address = _scratch()
    request = _words(address)
    request[0], request[1] = 8 * (2 + len(arguments)), 0
    for place in range(len(arguments)):
        request[2 + place] = arguments[place]
    return _invoke(_words(_words(frame)[xla.API])[function], (address,))


@jitted
def _error(frame: int, cause: int) -> int:
    """Return the address of a new XLA error, whose message is entry `cause` of `_MESSAGES`."""
    message = _words(_table_address())[0] + _MESSAGE_BYTES * cause
    code = xla.RESOURCE_EXHAUSTED if cause == _NO_MEMORY else xla.INTERNAL
    return _ask(frame, xla.CREATE_ERROR, (message, code))


def _handle(frame: int) -> int:
    """Answer a call from XLA, and return 0 or the address of an error."""
    fields = _words(frame)
    extension = fields[xla.EXTENSION]
    while extension:
        if _words(extension)[xla.EXTENSION_TYPE] & _INT == xla.METADATA_QUERY:
            metadata = _words(_words(extension)[xla.METADATA])
            metadata[xla.VERSION_SIZE], metadata[xla.VERSION_EXTENSION] = 24, 0
            metadata[xla.VERSION], metadata[xla.TRAITS] = _VERSION, 0
            return 0
        extension = _words(extension)[xla.NEXT_EXTENSION]
    api = _words(fields[xla.API])
    is_whole = fields[xla.FRAME_SIZE] > 8 * xla.RESULTS and api[xla.API_SIZE] > 8 * xla.SCHEDULE
    if not is_whole or api[xla.API_VERSION] & _INT != xla.MAJOR:
        return _error(frame, _UNKNOWN_CALL)
    header, table = carray(buffer(frame, -1)[0], 2, np.int32), _words(_table_address())
    row, parts = 1, header[1]
    while row < _ROWS and table[2 * row] != header[0]:
        row += 1
    if row == _ROWS or not table[2 * row + 1]:
        return _error(frame, _NO_KERNEL)
    shared = _allocate(8, 8)
    if not shared:
        return _error(frame, _NO_MEMORY)
    state = _words(shared)
    state[_FRAME], state[_KERNEL], state[_PARTS] = frame, table[2 * row + 1], parts
    state[_HOLDERS] = parts
    for _ in range(parts - 1):
        error = _ask(frame, xla.SCHEDULE, (fields[xla.CONTEXT], table[1], shared))
        if error:  # The program has no threads.
            _ask(frame, xla.DESTROY_ERROR, (error,))
            _let_go(shared)
    _work(shared)
    while _add(shared + 8 * _FINISHED, 0) < parts:
        _give_way()
    has_failed = state[_FAILED] > 0
    _let_go(shared)
    return _error(frame, _NO_MEMORY) if has_failed else 0


@functools.cache
def _registered(kernel: Kernel, *dtypes: np.dtype) -> int:
    """Compile `kernel` for these dtypes, enter it in `_KERNELS`, and return its number."""
    number = zlib.crc32(f"{kernel.__name__}{dtypes}".encode()) >> 1
    pointers = [types.CPointer(numba.from_dtype(dtype)) for dtype in dtypes]
    with _LOCK:
        _install()
        function = as_c_function(kernel, _WORD(_WORD, _WORD, _WORD, *pointers))
        _COMPILED.append(function)
        _KERNELS[len(_COMPILED)] = np.array([number, function.address])
        PREPARATIONS.setdefault(_TARGET, []).append(functools.partial(_registered, kernel, *dtypes))
    return number


@functools.cache
def _install() -> tuple[CFunc, CFunc]:
    """Register the handler with XLA, once. The cached result keeps the machine code alive."""
    binding.add_symbol(_TABLE, _KERNELS.ctypes.data)
    helper, handler = as_c_function(_help, types.void(_WORD)), as_c_function(_handle, _WORD(_WORD))
    _KERNELS[0] = np.array([_MESSAGES.ctypes.data, helper.address])
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.ctypes), "cpu")
    return helper, handler
