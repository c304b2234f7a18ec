"""Collectives, which a node and a group both have."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Literal

from . import _arrays, _native
from ._arrays import Array
from ._errors import InvalidError
from ._operation import Operation, Timeout, returning, run

Op = Literal["sum", "product", "min", "max", "avg", "and", "or", "xor"]


class Collectives:
    """Every member must call the same collectives in the same order. Many can be in flight.

    Members whose calls differ get `MismatchError`. If one is lost, all that cannot finish get
    `PeerLostError`. One that times out or is cancelled fails that collective for the others too.
    After any error, the arrays that were to be filled may hold anything.
    """

    _label = ""

    def _labelled(self, label: str) -> Collectives:
        """For a call that is made of a collective. Members compare `label`; errors show it."""
        labelled = copy.copy(self)
        labelled._label = label
        return labelled

    @property
    def _members(self) -> _native.Group:
        raise NotImplementedError

    def barrier(self, timeout: Timeout = None) -> None:
        """Returns when every member has called it."""
        run(self.ibarrier, timeout)

    def ibarrier(self) -> Operation[None]:
        """Starts a `barrier`."""
        barrier = self._members.collective(("barrier", [], [], "sum", self._label))
        return Operation(barrier, returning(None, []))

    def all_reduce(self, array: Array, op: Op = "sum", timeout: Timeout = None) -> Array:
        """Combines the members' arrays element by element, in place, and returns `array`.

        Every member gets the same bits. float16 and bfloat16 are accumulated in float32.
        """
        return run(lambda: self.iall_reduce(array, op), timeout)

    def iall_reduce(self, array: Array, op: Op = "sum") -> Operation[Array]:
        """Starts an `all_reduce`."""
        return self._start_collective("all_reduce", [], [array], op)

    def all_gather(self, array: Array, out: Array = None, timeout: Timeout = None) -> Array:
        """The members' arrays along a new first axis. `out` may have any shape of that size."""
        return run(lambda: self.iall_gather(array, out), timeout)

    def iall_gather(self, array: Array, out: Array = None) -> Operation[Array]:
        """Starts an `all_gather`."""
        return self._start_collective("all_gather", [array], None if out is None else [out])

    def reduce_scatter(
        self, array: Array, out: Array = None, op: Op = "sum", timeout: Timeout = None
    ) -> Array:
        """As `all_reduce`, but the n-th member gets only the n-th of equal parts.

        Without `out`, the array's first axis must count members.
        """
        return run(lambda: self.ireduce_scatter(array, out, op), timeout)

    def ireduce_scatter(self, array: Array, out: Array = None, op: Op = "sum") -> Operation[Array]:
        """Starts a `reduce_scatter`."""
        return self._start_collective("reduce_scatter", [array], None if out is None else [out], op)

    def all_to_all(
        self, arrays: Sequence[Array], out: Sequence[Array] | None = None, timeout: Timeout = None
    ) -> list[Array]:
        """Sends the n-th array to the n-th member, and returns what each has sent to this one.

        The arrays may differ in type and shape.
        """
        return run(lambda: self.iall_to_all(arrays, out), timeout)

    def iall_to_all(
        self, arrays: Sequence[Array], out: Sequence[Array] | None = None
    ) -> Operation[list[Array]]:
        """Starts an `all_to_all`."""
        return self._start_collective("all_to_all", arrays, out)

    def _start_collective(
        self, name: str, arrays: Sequence[Array], out: Sequence[Array] | None, op: Op = "sum"
    ) -> Operation[Any]:
        members = self._members
        try:
            sources = [_arrays.source(array) for array in arrays]
            filled = [] if out is None else list(out)
            if out is not None and not filled:
                raise InvalidError("`out` has no arrays")
            sinks = [_arrays.sink(array, is_read=name == "all_reduce") for array in filled]
        except BaseException as error:
            # The others are told, and later calls still match.
            members.refuse_collective(ascii(error))
            raise

        finishers = [finish for _, finish in sinks if finish]

        def conclude(new: list[_native.Received]) -> Any:
            for finish in finishers:
                finish()
            results = filled or [_arrays.wrap(it) for it in new]
            return results if name == "all_to_all" else results[0]

        views = [view for view, _ in sinks]
        return Operation(members.collective((name, sources, views, str(op), self._label)), conclude)
