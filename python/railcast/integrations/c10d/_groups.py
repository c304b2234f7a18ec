"""Makes the back end of each process group. Subgroups share the node of the default group."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from ... import Node
from ..._join import first_ranks_host, join_through
from ._backend import Backend

_default: weakref.ref[Backend] | None = None


def create(options: Any, _: object) -> Backend:
    """Every member calls this, in `init_process_group` or `new_group`."""
    global _default
    ranks, rank, size = options.global_ranks_in_group, options.group_rank, options.group_size
    default = _default and _default()
    # Collectives have the members in the order of their ranks, and torch may want another.
    if ranks and ranks == sorted(ranks) and default and default.is_open:
        return Backend(default.node, ranks, options, owns_node=False)
    backend = Backend(
        _join(options, (ranks[rank] if ranks else rank) == 0), range(size), options, owns_node=True
    )
    if not ranks:
        _default = weakref.ref(backend)
    return backend


def _join(options: Any, is_first_in_the_world: bool) -> Node:
    store, rank, size = options.store, options.group_rank, options.group_size
    # A store can outlive its group, and so have the keys of an earlier join.
    attempt, rounds = store.add(f"railcast/joins/{rank}", 1), itertools.count()

    def all_gather(text: str) -> list[str]:
        prefix = f"railcast/{attempt}/{next(rounds)}"
        # Not every store takes an empty value.
        store.set(f"{prefix}/{rank}", f"{text}\n")
        keys = [f"{prefix}/{other}" for other in range(size)]
        store.wait(keys, options.timeout)
        return [value.decode().rstrip("\n") for value in store.multi_get(keys)]

    return join_through(all_gather, rank, size, first_ranks_host(is_first_in_the_world), {})
