"""`save` and `load` keep a model in a NumPy archive of its arrays and a JSON outline.

The format has version 1. The entry `outline` holds {"format", "version", "tree"}. A node of the
tree is a JSON scalar, or an object with one of the keys "array", "key", "narrow", "tuple", "list",
"dict", "module" and "own". Reading makes only the `public_classes`, and runs none of their code.
"""

from __future__ import annotations

import dataclasses
import json
import os
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from gamp_jax._utils import checks
from gamp_jax._utils.files import check_version, remove_leftovers, written_atomically
from gamp_jax.storage.catalogue import public_classes, public_name

_FORMAT, _VERSION = "gamp_jax model", 1
"""Each file states this name and version of its format, and a later version is refused."""


def save(path: str | os.PathLike[str], model: PyTree) -> None:
    """Write a model to a file, from which `load` reads it back.

    Of your own functions and Modules only the numbers and arrays are stored, and not the code. To
    read such a file, `load` needs `like=`.

    Args:
        path: the file to write, which is a NumPy `.npz` archive whatever its name. An earlier file
            is replaced whole, or left as it is if the write fails.
        model: a model, or a part of one such as its denoiser. For a result of `tune` or `learn`,
            pass its `.model`.
    """
    if public_name(type(model)) is None and type(model).__module__.startswith("gamp_jax"):
        raise TypeError(f"Save a model, not a {type(model).__name__}: pass its .model.")
    arrays: list[np.ndarray] = []
    outline = {"format": _FORMAT, "version": _VERSION, "tree": _encode(model, arrays)}
    remove_leftovers(Path(path).parent, Path(path).name)
    with written_atomically(path) as file:
        np.savez(file, *arrays, outline=np.array(json.dumps(outline)), allow_pickle=False)


def load(path: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """Return the model, or the part of one, that `save` wrote to a file.

    Loading runs no code from the file.

    Args:
        path: the file to read.
        like: a model of the same form, which is needed if the file holds functions or Modules of
            your own. It supplies their code, and the file supplies their arrays.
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


def _encode(node: PyTree, arrays: list[np.ndarray]) -> PyTree:
    """Return the JSON outline of a pytree, and append its arrays to `arrays`.

    The outline refers to the k-th array as `arr_k`, which is the name that `np.savez` gives it.
    """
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
    return {"own": _code_name(node), "values": values}


def _decode(node: PyTree, arrays: dict[str, np.ndarray], like: PyTree) -> PyTree:
    """Return the pytree that a node of the JSON outline describes.

    `arrays` holds the archive's arrays by name, and `like` is the matching part of the user's
    `like=`, or None.
    """

    def decode(node: PyTree, like: PyTree = None) -> PyTree:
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
            return _restore_own(name, [decode(value) for value in values], like)
    return node


def _restore_own(name: str, values: list[PyTree], like: PyTree) -> PyTree:
    """Return `like`, a user's own function or Module, with the stored `values` as its numbers.

    `like` is refused unless it has the stored `name`, and arrays of the stored shapes.
    """
    if like is None:
        raise ValueError(
            f"The file holds your own {name}, whose code is not stored. Pass a model of the same "
            "form as like=."
        )
    if _code_name(like) != name:
        raise ValueError(f"The file holds your own {name}, but like= has {_code_name(like)} there.")
    numbers, rest = eqx.partition(like, eqx.is_array_like)
    old, structure = jax.tree.flatten(numbers)
    wanted, given = ([np.shape(x) for x in side] for side in (values, old))
    if wanted != given:
        raise ValueError(
            f"The file's {name} has arrays of shapes {wanted}, but that in like= has {given}."
        )
    return eqx.combine(structure.unflatten(values), rest)


def _code_name(node: object) -> str:
    """Return the name of a function, of the function within a partial, or of an object's class."""
    node = getattr(node, "func", node)
    return getattr(node, "__name__", type(node).__name__)
