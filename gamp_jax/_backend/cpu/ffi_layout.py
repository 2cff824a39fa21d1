"""Where `bridge` finds the fields of XLA's C structures, checked against jaxlib's header."""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path

import jax

PLACES: dict[str, int] = {}
"""This maps the C name of each field that the bridge uses to its offset in 64-bit words."""
MAJOR, MINOR = 0, 3
"""The bridge is written for this version of XLA's foreign function interface."""


def _at(field: str, word: int) -> int:
    """Note that the bridge expects a C `field` at this `word` of its structure, and return it."""
    PLACES[field] = word
    return word


FRAME_SIZE = _at("CallFrame.struct_size", 0)
EXTENSION = _at("CallFrame.extension_start", 1)
API = _at("CallFrame.api", 2)
CONTEXT = _at("CallFrame.ctx", 3)
OPERAND_COUNT = _at("CallFrame.args.size", 7)
OPERANDS = _at("CallFrame.args.args", 9)
RESULTS = _at("CallFrame.rets.rets", 14)
DATA = _at("Buffer.data", 3)
SHAPE = _at("Buffer.dims", 5)
EXTENSION_TYPE = _at("Metadata_Extension.extension_base.type", 1)
NEXT_EXTENSION = _at("Metadata_Extension.extension_base.next", 2)
METADATA = _at("Metadata_Extension.metadata", 3)
VERSION_SIZE = _at("Metadata.api_version.struct_size", 1)
VERSION_EXTENSION = _at("Metadata.api_version.extension_start", 2)
VERSION = _at("Metadata.api_version.major_version", 3)
TRAITS = _at("Metadata.traits", 4)
API_SIZE = _at("Api.struct_size", 0)
API_VERSION = _at("Api.api_version.major_version", 4)
CREATE_ERROR = _at("Api.XLA_FFI_Error_Create", 6)
DESTROY_ERROR = _at("Api.XLA_FFI_Error_Destroy", 8)
SCHEDULE = _at("Api.XLA_FFI_ThreadPool_Schedule", 17)
# The arguments of each of XLA's functions follow a size and an extension, in this order.
PLACES |= {
    f"{function}_Args.{name}": word
    for function, names in {
        "Error_Create": ["message", "errc"],
        "Error_Destroy": ["error"],
        "ThreadPool_Schedule": ["ctx", "task", "data"],
    }.items()
    for word, name in enumerate(["struct_size", "extension_start", *names])
}

METADATA_QUERY, RESOURCE_EXHAUSTED, INTERNAL = 1, 8, 13
_CONSTANTS = {
    "API_MAJOR": MAJOR,
    "Extension_Metadata": METADATA_QUERY,
    "Error_Code_RESOURCE_EXHAUSTED": RESOURCE_EXHAUSTED,
    "Error_Code_INTERNAL": INTERNAL,
}
_SCALARS = {
    "int": ctypes.c_int,
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
}


@functools.cache
def matches_jaxlib() -> bool:
    """Return whether the bridge can run on this machine, with the jaxlib that is installed."""
    if os.name != "posix" or sys.byteorder != "little" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return False
    try:
        return matches(header_path().read_text(encoding="utf-8"))
    except OSError:
        return False


def header_path() -> Path:
    """Return the path of the C header of XLA's foreign function interface, within jaxlib."""
    return Path(jax.ffi.include_dir()) / "xla" / "ffi" / "api" / "c_api.h"


def matches(header: str) -> bool:
    """Return whether XLA's `header` has every field and constant where the bridge expects it."""
    header = re.sub(r"//.*|(?s:/\*.*?\*/)", "", header)
    constants = {name: int(n) for name, n in re.findall(r"XLA_FFI_(\w+)[ =]+(\d+)\b", header)}
    if not _CONSTANTS.items() <= constants.items() or constants.get("API_MINOR", 0) < MINOR:
        return False
    offsets = _offsets(header)
    return all(offsets.get(field) == 8 * word for field, word in PLACES.items())


def _offsets(header: str) -> dict[str, int]:
    """Return the offset in bytes of each field in the C `header`, by "Structure.field".

    A structure is read only as far as its first field of an unknown type.
    """
    header = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"\1* \1", header)
    kinds: dict[str, type | None] = dict(_SCALARS)
    kinds |= dict.fromkeys(re.findall(r"typedef enum \{[^}]*\} (\w+);", header), ctypes.c_int)
    kinds |= {new: kinds.get(old) for old, new in re.findall(r"typedef (\w+) (\w+);", header)}
    offsets: dict[str, dict[str, int]] = {}
    for name, body in re.findall(r"struct (\w+) \{([^}]*)\}", header):
        fields, declared, declarations = [], {}, body.split(";")[:-1]
        for declaration in declarations:
            parts = re.fullmatch(r"\s*(?:const |struct )*(\w+)(\**) (\w+)", declaration)
            if not parts or not (kind := ctypes.c_void_p if parts[2] else kinds.get(parts[1])):
                break
            fields.append((parts[3], kind))
            declared[parts[3]] = parts[1] + parts[2]
        structure = type(name, (ctypes.Structure,), {"_fields_": fields})
        kinds[name], offsets[name] = structure if len(fields) == len(declarations) else None, {}
        for field, _ in fields:
            start = offsets[name][field] = getattr(structure, field).offset
            for inner, offset in offsets.get(declared[field], {}).items():
                offsets[name][f"{field}.{inner}"] = start + offset
    return {
        f"{name.removeprefix('XLA_FFI_')}.{field}": offset
        for name, fields in offsets.items()
        for field, offset in fields.items()
    }
