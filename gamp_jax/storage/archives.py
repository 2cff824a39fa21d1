"""`save` and `load`: a model as a NumPy archive of its arrays and a JSON outline.

Version 1. The entry `outline` holds {"format", "version", "tree"}. A node of the tree is a JSON
scalar, or an object with one of the keys "array", "key", "narrow", "tuple", "list", "dict",
"module" and "own". Reading makes only the `public_classes`, and runs none of their code.
"""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from gamp_jax._utils import checks
from gamp_jax._utils.files import check_version, remove_leftovers, written_atomically
from gamp_jax.storage.catalogue import public_classes, public_name

_FORMAT, _VERSION = "gamp_jax model", 1


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write a model, or a part of one such as its denoiser. An earlier file is replaced whole.

    Of your own functions and Modules only the arrays are stored, and `load` needs `like=`.
    """
    if public_name(type(model)) is None and type(model).__module__.startswith("gamp_jax"):
        raise TypeError(f"Save a model, not a {type(model).__name__}: pass its .model.")
    arrays: list[np.ndarray] = []
    outline = {"format": _FORMAT, "version": _VERSION, "tree": _encode(model, arrays)}
    remove_leftovers(Path(path).parent, Path(path).name)
    with written_atomically(path) as file:
        np.savez(file, *arrays, outline=np.array(json.dumps(outline)), allow_pickle=False)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote.

    Args:
        like: a model of the same form, which supplies the code of any parts of your own.
    """
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            outline, arrays = json.loads(archive["outline"].item()), dict(archive)
        version, tree = outline["version"], outline["tree"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"{path} is not a file from gj.save, or it is damaged.") from None
    check_version(path, version, _VERSION)
    try:
        return _decode(tree, arrays, like)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or holds an unknown part: {error}.") from None


def _encode(node: Any, arrays: list[np.ndarray]) -> Any:
    if checks.is_key(node):
        return {
            "key": _encode(jax.random.key_data(node), arrays),
            "impl": str(jax.random.key_impl(node)),
        }
    if eqx.is_array(node) and node.dtype.kind == "V":  # Such as bfloat16, which NumPy cannot store.
        return {"narrow": _encode(np.asarray(node, np.float32), arrays), "dtype": node.dtype.name}
    if eqx.is_array(node):
        arrays.append(np.asarray(node))
        return {"array": f"arr_{len(arrays) - 1}"}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if type(node) in (tuple, list):
        return {type(node).__name__: [_encode(item, arrays) for item in node]}
    if type(node) is dict:
        return {"dict": [[_encode(part, arrays) for part in item] for item in node.items()]}
    if name := public_name(type(node)):
        fields = {f.name: getattr(node, f.name) for f in dataclasses.fields(node)}
        return {"module": name, "fields": {k: _encode(v, arrays) for k, v in fields.items()}}
    values = [_encode(leaf, arrays) for leaf in jax.tree.leaves(node) if eqx.is_array_like(leaf)]
    return {"own": _name(node), "values": values}


def _decode(node: Any, arrays: dict[str, np.ndarray], like: Any) -> Any:
    def decode(node: Any, like: Any = None) -> Any:
        return _decode(node, arrays, like)

    match node:
        case {"array": name}:
            return arrays[name]
        case {"key": data, "impl": impl}:
            return jax.random.wrap_key_data(decode(data), impl=impl)
        case {"narrow": data, "dtype": dtype}:
            return decode(data).astype(dtype)
        case {"tuple": items} | {"list": items}:
            likes = dict(enumerate(like)) if isinstance(like, tuple | list) else {}
            items = [decode(item, likes.get(index)) for index, item in enumerate(items)]
            return tuple(items) if "tuple" in node else items
        case {"dict": items}:
            likes = like if isinstance(like, dict) else {}
            return {decode(k): decode(v, likes.get(decode(k))) for k, v in items}
        case {"module": name, "fields": fields}:
            module = object.__new__(public_classes()[name])
            for field in dataclasses.fields(module):
                value = decode(fields[field.name], getattr(like, field.name, None))
                object.__setattr__(module, field.name, value)
            return module
        case {"own": name, "values": values}:
            return _filled(name, [decode(value) for value in values], like)
    return node


def _filled(name: str, values: list[Any], like: Any) -> Any:
    if like is None:
        raise ValueError(
            f"The file holds your own {name}, whose code is not stored. Pass a model of the same "
            "form as like=."
        )
    if _name(like) != name:
        raise ValueError(f"The file holds your own {name}, but like= has {_name(like)} there.")
    numbers, rest = eqx.partition(like, eqx.is_array_like)
    old, structure = jax.tree.flatten(numbers)
    wanted, given = ([np.shape(x) for x in side] for side in (values, old))
    if wanted != given:
        raise ValueError(
            f"The file's {name} has arrays of shapes {wanted}, but that in like= has {given}."
        )
    return eqx.combine(structure.unflatten(values), rest)


def _name(node: Any) -> str:
    node = getattr(node, "func", node)
    return getattr(node, "__name__", type(node).__name__)
