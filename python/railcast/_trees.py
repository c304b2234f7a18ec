"""State: trees of dicts, lists and tuples, whose leaves are arrays or plain values.

A tree travels as named arrays. An array's name is its path, such as `optim['state'][0]['step']`.
All else is in the tree's *skeleton*, which is JSON in one more array. A flat dict of arrays needs
none, and nor does a lone array.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from ._errors import InvalidError, MismatchError, UnsupportedError
from ._shards import is_list_of_shards

Tree = Any
Skeleton = Any
"""A plain value, or a dict whose one key says what its value describes."""

MAX_DEPTH = 64
MAX_SIZE = 1 << 24
LONE = "(array)"
"""The name of an array that is in no tree."""

# Publishers of one version may have different skeletons, so each is named by its contents.
_SKELETON = "(tree)"
_SKELETON_NAME = re.compile(r"\(tree\)\[[0-9a-f]{32}\]")
_VALUES = type(None), bool, int, float, complex, str


def is_tree(value: object) -> bool:
    """Whether it is anything but a lone array."""
    kind: type = type(value)
    return _is_tree_type(kind)


@functools.cache
def _is_tree_type(kind: type) -> bool:
    is_numpys = issubclass(kind, np.generic) and not issubclass(kind, str)
    return issubclass(kind, (Mapping, list, tuple, *_VALUES)) and not is_numpys


def flatten(tree: Tree) -> dict[str, Any]:
    """The arrays that stand for `tree`, by name."""
    _measure(tree, 0, {})
    arrays: dict[str, Any] = {}
    skeleton = _describe(tree, None, arrays)
    is_flat = isinstance(tree, Mapping) and list(tree) == list(arrays)
    if is_flat or _is_array(tree):
        return arrays
    text = json.dumps(skeleton, ensure_ascii=False).encode(errors="surrogatepass")
    arrays[f"{_SKELETON}[{hashlib.blake2b(text, digest_size=16).hexdigest()}]"] = text
    return arrays


def unflatten(arrays: dict[str, Any]) -> Tree:
    """The tree that `arrays` stand for."""
    return _build(_skeleton_of(arrays), arrays)


class Destination:
    """A receiver's own tree. Its arrays are filled, and all else is replaced by what was sent."""

    arrays: dict[str, Any]
    placeholders: list[str]
    """The names under which it takes new arrays, for those that it lacks."""

    def __init__(self, tree: Tree) -> None:
        _measure(tree, 0, {})
        self._tree, self.arrays, self.placeholders = tree, {}, [_SKELETON]
        # The names of the branches and leaves that have no array.
        self._replaced: set[str] = set()
        if not self._find(tree, None):
            self._replaced.update(_name(None, key) for key, _ in _children(tree, None))
            if _is_numbered(tree):
                self.placeholders.append("")
        self.placeholders += self._replaced

    def update(self, new: dict[str, Any], *, is_subset: bool = False) -> Tree:
        """Brings the tree up to date from the `new` arrays that came for its placeholders.

        Dicts and lists are changed in place. With `is_subset`, it takes no names that it lacks.
        """
        is_value = not _is_branch(self._tree) and not self.arrays
        if is_value and not new:
            raise MismatchError(f"arrays were sent, and {self._tree!r} has no place for them")
        if not new and len(self.placeholders) == 1:
            return self._tree
        arrays = {**self.arrays, **new}
        skeleton = _skeleton_of(arrays)
        if is_value:
            return _build(skeleton, arrays)
        seen: set[int] = set()

        def update(ours: Tree, sent: Skeleton, name: str | None, is_subset: bool) -> Tree:
            if (LONE if name is None else name) in self.arrays:
                return ours
            if name in self._replaced:
                return _build(sent, arrays)
            own, theirs = dict(_children(ours, name)), _branches(sent)
            if lacking := [key for key in own if key not in theirs]:
                raise MismatchError(f"nothing was sent as {_name(name, lacking[0])!r}")
            is_subset = is_subset and not _is_numbered(ours)
            updated = {}
            for key, branch in theirs.items():
                if key in own:
                    updated[key] = update(own[key], branch, _name(name, key), is_subset)
                elif not is_subset:
                    updated[key] = _build(branch, arrays)
            # A branch that is in two places may have been sent two values.
            is_shared = id(ours) in seen
            seen.add(id(ours))
            return _refill(ours, updated, is_shared=is_shared)

        return update(self._tree, skeleton, None, is_subset)

    def _find(self, tree: Tree, name: str | None) -> bool:
        """Says whether the tree has an array to fill."""
        if _is_array(tree):
            if name is not None and isinstance(tree, bytes | np.generic):
                return False
            _add(self.arrays, name, tree)
            return True
        children = [(_name(name, key), child) for key, child in _children(tree, name)]
        empty = [path for path, child in children if not self._find(child, path)]
        if len(empty) == len(children):
            return False
        self._replaced.update(empty)
        if _is_numbered(tree):
            self.placeholders.append(name or "")
        return True


def _refill(branch: Tree, children: dict[str | int, Tree], *, is_shared: bool) -> Tree:
    """The branch with those children, in place if it can be."""
    if isinstance(branch, tuple):
        return tuple(children.values())
    if not isinstance(branch, MutableMapping | list):
        return children
    branch = copy.copy(branch) if is_shared else branch
    if isinstance(branch, list):
        branch[:] = children.values()
    else:
        for key, child in children.items():
            branch[key] = child
    return branch


def _is_numbered(branch: Tree) -> bool:
    """Lists, and dicts such as an optimizer's state, grow as training goes on."""
    if isinstance(branch, Mapping):
        return bool(branch) and not any(isinstance(key, str) for key in branch)
    return isinstance(branch, list | tuple)


def _is_array(tree: Tree) -> bool:
    """Whatever is not an array either is refused when it is described."""
    return not is_tree(tree) or is_list_of_shards(tree)


def _is_branch(tree: Tree) -> bool:
    return isinstance(tree, Mapping | list | tuple)


def _children(tree: Tree, name: str | None) -> Iterator[tuple[str | int, Tree]]:
    if isinstance(tree, list | tuple):
        yield from enumerate(tree)
    elif isinstance(tree, Mapping):
        for key, child in tree.items():
            if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
                where = "" if name is None else f" in {name!r}"
                raise UnsupportedError(f"the key {key!r}{where} is not a string or an integer")
            if name is None and key == LONE:
                raise UnsupportedError(f"{key!r} cannot name an array; use another string")
            yield str.__str__(key) if isinstance(key, str) else int(key), child


def _name(parent: str | None, key: str | int) -> str:
    if parent is None and isinstance(key, str):
        return key
    return f"{parent or ''}[{key!a}]"


def _measure(tree: Tree, depth: int, sizes: dict[int, tuple[Tree, int, int]]) -> tuple[int, int]:
    """Returns a tree's size and height, unless either passes its limit.

    A branch that is in many places is gone through once, so a vast tree is refused quickly.
    """
    if depth > MAX_DEPTH:
        raise InvalidError(f"the tree is more than {MAX_DEPTH} levels deep, or contains itself")
    if _is_array(tree) or not _is_branch(tree):
        return 1, 0
    if id(tree) not in sizes or depth + sizes[id(tree)][2] > MAX_DEPTH:
        size, height = 1, 0
        for child in tree.values() if isinstance(tree, Mapping) else tree:
            child_size, child_height = _measure(child, depth + 1, sizes)
            size, height = size + child_size, max(height, child_height + 1)
        if size > MAX_SIZE:
            raise InvalidError(f"the tree has more than {MAX_SIZE} branches and leaves")
        # Keeping the branch keeps its id from being used again.
        sizes[id(tree)] = tree, size, height
    return sizes[id(tree)][1:]


def _add(arrays: dict[str, Any], name: str | None, array: Any) -> str:
    name = LONE if name is None else name
    if name in arrays:
        raise InvalidError(f"two arrays have the path {name!r}; give one another key")
    arrays[name] = array
    return name


def _describe(tree: Tree, name: str | None, arrays: dict[str, Any]) -> Skeleton:
    if _is_array(tree):
        return {"array": _add(arrays, name, tree)}
    if isinstance(tree, complex):
        return {"complex": [tree.real, tree.imag]}
    if isinstance(tree, int) and tree.bit_length() > 64:
        # Python limits the length of decimal integers.
        return {"int": hex(tree)}
    if not _is_branch(tree):
        return tree
    items = [
        (key, _describe(child, _name(name, key), arrays)) for key, child in _children(tree, name)
    ]
    if isinstance(tree, Mapping):
        # Learning rate schedulers use the methods of a `Counter`.
        return {"counter" if isinstance(tree, Counter) else "dict": items}
    return {"list" if isinstance(tree, list) else "tuple": [child for _, child in items]}


def _branches(skeleton: Skeleton) -> dict[str | int, Skeleton]:
    match skeleton:
        case {"dict": items} | {"counter": items}:
            return dict(items)
        case {"list": items} | {"tuple": items}:
            return dict(enumerate(items))
    return {}


def _build(skeleton: Skeleton, arrays: dict[str, Any]) -> Tree:
    match skeleton:
        case {"array": name}:
            if name not in arrays:
                raise MismatchError(f"the array {name!r} was sent, but the receiver has none")
            return arrays[name]
        case {"dict": items}:
            return {key: _build(child, arrays) for key, child in items}
        case {"counter": items}:
            return Counter(_build({"dict": items}, arrays))
        case {"list": items}:
            return [_build(child, arrays) for child in items]
        case {"tuple": items}:
            return tuple(_build(child, arrays) for child in items)
        case {"complex": parts}:
            return complex(*parts)
        case {"int": digits}:
            return int(digits, 16)
    return skeleton


def _skeleton_of(arrays: dict[str, Any]) -> Skeleton:
    """The skeletons among `arrays` as one, with the arrays that are in none as its keys."""
    if arrays.keys() == {LONE}:
        return {"array": LONE}
    skeletons, flat = [], {}
    for name, array in arrays.items():
        if _SKELETON_NAME.fullmatch(name):
            skeletons.append(json.loads(array))
        else:
            flat[name] = {"array": name}
    for skeleton in skeletons:
        for name in _array_names(skeleton):
            flat.pop(name, None)
    if flat or not skeletons:
        skeletons.append({"dict": list(flat.items())})
    return functools.reduce(lambda a, b: _merge(a, b, None), skeletons)


def _array_names(skeleton: Skeleton) -> Iterator[str]:
    if isinstance(skeleton, dict) and "array" in skeleton:
        yield skeleton["array"]
    for branch in _branches(skeleton).values():
        yield from _array_names(branch)


def _merge(first: Skeleton, second: Skeleton, name: str | None) -> Skeleton:
    """Ranks that publish together may have different keys, as pipeline stages do."""
    match first, second:
        case {"dict": _}, {"dict": _}:
            merged = _branches(first)
            for key, branch in _branches(second).items():
                is_shared = key in merged
                merged[key] = _merge(merged[key], branch, _name(name, key)) if is_shared else branch
            return {"dict": list(merged.items())}
        case ({"list": a}, {"list": b}) | ({"tuple": a}, {"tuple": b}) if len(a) == len(b):
            pairs = enumerate(zip(a, b, strict=True))
            return {next(iter(first)): [_merge(*pair, _name(name, key)) for key, pair in pairs]}
    # As text, a NaN is equal to itself.
    if json.dumps(first) != json.dumps(second):
        raise MismatchError(f"the ranks have published different values for {name or 'the root'!r}")
    return first
