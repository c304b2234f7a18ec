"""A process's handle on its job."""

from __future__ import annotations

import functools
import json
import math
import operator
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import _arrays, _dtypes, _native, _regions, _sets, _trees, _versions
from ._arrays import Array
from ._collectives import Collectives
from ._errors import InvalidError, MismatchError
from ._group import Group
from ._native import RequestId
from ._operation import Operation, Timeout, returning, run
from ._regions import Notification, Numbers, Pages, Part, Region
from ._registration import Registration
from ._sets import Arrays
from ._stats import Stats
from ._versions import Publishing, Version, Wanted
from .feed import Feed


class Node(Collectives):
    """A process's handle on its job, from `join`, or with no job from `start`.

    Any thread may use it. Calls that wait take a `timeout` in seconds, release the GIL and yield to
    Ctrl-C. Those whose names start with `i` return an `Operation` instead. None waits for a peer
    that is dead, frozen or cut off: it raises `PeerLostError` within the peer timeout.
    """

    rank: int
    """This process's number in the job."""
    world_size: int
    """How many ranks started the job."""

    def __init__(self, native: _native.Node) -> None:
        self._native = native
        self.rank, self.world_size = native.rank, native.world_size
        # Regions and workers, which must outlive the objects that stand for them.
        self._kept: set[object] = set()
        # By feed, how many passes its datasets have made.
        self._passes: dict[str, Counter[object]] = {}

    def __repr__(self) -> str:
        return f"<railcast.Node: rank {self.rank} of {self.world_size}>"

    def __enter__(self) -> Node:
        return self

    def __exit__(self, exception: type[BaseException] | None, *details: object) -> None:
        # After an exception, peers may never take what was sent.
        closing = self.iclose()
        if exception is None:
            closing.wait()

    def report(self) -> dict[str, Any]:
        """Which provider and NICs this node uses, and why."""
        return dict(json.loads(self._native.report()))

    def stats(self) -> Stats:
        """Each peer's and path's traffic and health, what waits or is unread, and what is held."""
        stats: Stats = json.loads(self._native.stats())
        return stats

    def metrics(self) -> str:
        """The node's figures as Prometheus text. Operations are timed from the first call on."""
        return self._native.metrics()

    def alloc(
        self, shape: int | Sequence[int], dtype: Any = np.float32, *, device: Any = None
    ) -> Array:
        """Zeros in the fastest memory to send from and receive into.

        A PyTorch `dtype` gives a tensor, and any other a NumPy array. A `device` such as "cuda:0"
        needs the former.
        """
        sizes = [
            operator.index(size) for size in (shape if isinstance(shape, Iterable) else [shape])
        ]
        is_torch = type(dtype).__module__ == "torch"
        dtype = dtype if is_torch else np.dtype(dtype)
        _dtypes.index_of(dtype)
        length = math.prod(sizes) * dtype.itemsize
        if min(sizes, default=0) < 0 or length >= 2**63:
            raise InvalidError(f"no array can have the shape {tuple(sizes)}")
        if device is not None and str(device) != "cpu":
            if not is_torch:
                raise InvalidError(f"an array on {device} needs a PyTorch dtype, not {dtype}")
            return sys.modules["torch"].zeros(sizes, dtype=dtype, device=device)
        raw = np.asarray(self._native.alloc(length))
        return _arrays.as_torch(raw, dtype, sizes) if is_torch else np.ndarray(sizes, dtype, raw)

    def register(self, arrays: Arrays, timeout: Timeout = None) -> Registration:
        """Pins an array, or those of a tree, on every NIC until the result is closed or dropped.

        Meanwhile NICs fill these arrays, and views of them, with no copy. In return, giving up an
        operation that is filling one waits for its reads in flight: for a round trip, or up to the
        peer timeout if the sender is frozen or cut off.
        """
        registration = self._native.register(_sets.registrables(arrays))
        try:
            registration.pin(timeout)
        except BaseException:
            registration.close()
            raise
        return Registration(registration)

    def send(
        self, peer: int, key: str, array: Array, timeout: Timeout = None, *, step: int | None = None
    ) -> None:
        """Sends an array or a tree to `peer`. Each peer, key and step is first in, first out.

        It returns when the array may be changed again: at once for one of up to 32 KiB, unless the
        peer has 4 MiB yet to receive, and otherwise when the peer has received it. So two ranks
        that both send must `irecv` first.

        A send that times out goes on from a copy, so the array may be changed then too.
        """
        self._send(peer, key, step, array).wait(timeout)

    def isend(
        self, peer: int, key: str, array: Array, *, step: int | None = None
    ) -> Operation[None]:
        """Starts a `send`. Leave the array unchanged until it is done or given up."""
        return Operation(self._send(peer, key, step, array), _nothing)

    def _send(self, peer: int, key: str, step: int | None, array: Arrays) -> _native.Operation:
        if _trees.is_tree(array):
            return self._native.send_tree(peer, key, step, _sets.sources(array))
        return self._native.send(peer, key, step, _arrays.source(array))

    def recv(
        self,
        peer: int,
        key: str,
        out: Array | None = None,
        timeout: Timeout = None,
        *,
        step: int | None = None,
        request_id: RequestId | None = None,
    ) -> Array:
        """Returns the next array or tree that `peer` sends under `key`, as the kind that was sent.

        With `out`, it fills and returns that, which needs the sender's element type and shape. A
        timeout or `MismatchError` loses nothing: the array goes to the next receive of its key.

        With a `request_id` it keeps its place and its array for a repeat with the same id, which
        never takes the next array: once delivered, a repeat is a `RequestError`.
        """
        if out is not None and _trees.is_tree(out):
            return self.irecv(peer, key, out, step=step, request_id=request_id).wait(timeout)
        view, finish = (None, None) if out is None else _arrays.sink(out)
        receive = self._native.recv(peer, key, step, request_id, view)
        try:
            received = receive.wait(timeout)
            if finish:
                finish()
            return _sets.wrap_message(received) if out is None else out
        except BaseException:
            receive.undo()
            raise

    def irecv(
        self,
        peer: int,
        key: str,
        out: Array | None = None,
        *,
        step: int | None = None,
        request_id: RequestId | None = None,
    ) -> Operation[Array]:
        """Starts a `recv`."""
        if out is None:
            receive = self._native.recv(peer, key, step, request_id, None)
            return Operation(receive, _sets.wrap_message)
        if _trees.is_tree(out):
            return self._irecv_tree(peer, key, out, step, request_id)
        view, unstage = _arrays.sink(out)
        receive = self._native.recv(peer, key, step, request_id, view)
        return Operation(receive, returning(out, [unstage] if unstage else []))

    def _irecv_tree(
        self, peer: int, key: str, out: Arrays, step: int | None, request_id: RequestId | None
    ) -> Operation[Arrays]:
        """A tree comes as one message, from which its arrays are copied."""
        sinks = _sets.Sinks(out)
        views = sinks.views()
        receive = self._native.recv(peer, key, step, request_id, None)

        def conclude(received: _native.Received | _sets.Named) -> Arrays:
            came = received if isinstance(received, list) else [(_trees.LONE, received)]
            try:
                return sinks.finish(self._native.fill(peer, came, views, sinks.tree.placeholders))
            except MismatchError:
                receive.undo()
                raise

        return Operation(receive, conclude)

    def recv_any(
        self, peers: Iterable[int], key: str, timeout: Timeout = None, *, step: int | None = None
    ) -> tuple[int, Array]:
        """Returns whichever of `peers` next sends under `key`, with its array or tree.

        While none has sent anything, it raises `PeerLostError` if one is lost or all have left.
        """
        return run(lambda: self.irecv_any(peers, key, step=step), timeout)

    def irecv_any(
        self, peers: Iterable[int], key: str, *, step: int | None = None
    ) -> Operation[tuple[int, Array]]:
        """Starts a `recv_any`."""
        receive = self._native.recv_any(list(peers), key, step)
        return Operation(receive, lambda came: (came[0], _sets.wrap_message(came[1])))

    def request_id(self) -> RequestId:
        """A new id for `recv`. It expires if 130,000 later receives start before its first use."""
        return self._native.request_id()

    def cancel(self, request_id: RequestId) -> None:
        """Ends a request. Its array, if undelivered, goes to the next receive of its key."""
        self._native.cancel(request_id)

    def abort_step(self, step: int, reason: str) -> None:
        """Ends `step` between this rank and every other.

        On both sides its sends, receives and broadcasts raise `StepEndedError`, and its undelivered
        arrays are freed.
        """
        self._native.abort_step(step, reason)

    def close_step(self, step: int) -> None:
        """As `abort_step`, for a step of which the peers have received what they need."""
        self._native.close_step(step)

    def broadcast(
        self,
        arrays: Arrays = None,
        root: int = 0,
        timeout: Timeout = None,
        *,
        step: int | None = None,
        resume: bool = False,
    ) -> Arrays:
        """Gives every rank the array or tree of `root`, and returns it.

        The other ranks pass `None` for new arrays, or their own to fill in place. Those need the
        same names and element types, and the same shapes or ones with neighbouring axes merged. So
        `broadcast(model.state_dict())` updates every model.

        All ranks call it. Calls with a `step` match by that, and repeating one that timed out
        resumes it. Others match by their order, whether or not they fail. After one of those has
        timed out, the next is refused: pass `resume=True`, or call `skip_broadcast` first.

        A rank that is lost or mismatched holds up no other, and the root gets `IncompleteError`.
        """
        return self._world.broadcast(arrays, root, timeout, step=step, resume=resume)

    def ibroadcast(
        self, arrays: Arrays = None, root: int = 0, *, step: int | None = None, resume: bool = False
    ) -> Operation[Arrays]:
        """Starts a `broadcast`."""
        return self._world.ibroadcast(arrays, root, step=step, resume=resume)

    def skip_broadcast(self) -> bool:
        """Does without the earliest broadcast that was given up, and says whether there was one."""
        return self._world.skip_broadcast()

    @functools.cached_property
    def _world(self) -> Group:
        return Group(self._native.world(), self.rank)

    @property
    def _members(self) -> _native.Group:
        return self._world._members

    def group(self, ranks: Iterable[int] | bytes, name: str | None = None) -> Group:
        """The group of `ranks`, which must include this one. It takes no communication.

        Groups with different names are independent, even if they have the same ranks. A member
        that does not know all the others passes the `handle` of their group instead.
        """
        if not isinstance(ranks, bytes | bytearray | memoryview):
            return Group(self._native.group(list(ranks), name), self.rank)
        if name is not None:
            raise InvalidError("a group's handle has its name already")
        return Group(self._native.join_group(bytes(ranks)), self.rank)

    def publish(
        self,
        name: str,
        version: int,
        arrays: Arrays,
        *,
        ranks: Iterable[int] | None = None,
        dtype: Any = None,
        delta: bool = False,
        copy: bool = False,
    ) -> Version:
        """Offers an array or a tree to every rank, present and future, until it is withdrawn.

        With `ranks`, each of those publishes the DTensors or `Shard`s that it has, and the version
        exists once all have. The call waits for none of them.

        The arrays are served from where they lie: if they change, fetches fail. `copy` takes a
        snapshot instead. So does `dtype`, which casts float32, float16 and bfloat16 to one of
        those. So does `delta`, which also notes what has changed since the last version.

        Versions of a name must rise. Of those whose `Version` is dropped, the latest two stay.
        """
        how = Publishing.of(ranks, dtype, delta, copy)
        return _versions.publish(self._native, name, version, arrays, how)

    def fetch(
        self,
        name: str,
        version: int | None = None,
        timeout: Timeout = None,
        *,
        out: Arrays = None,
        after: Version | int | None = None,
        base: Version | int | None = None,
    ) -> Version:
        """Gets that version of `name`, or the latest, or the latest once there is one `after` that.

        It waits for one that has yet to be published. One that was withdrawn is a `GoneError`.

        With `out` it fills those arrays, DTensors or `Shard`s, and gets nothing else. If `out`
        holds the version `base`, only changes need travel. If the call raises, the error's
        `out_is_incomplete` says whether it has written any of `out`.
        """
        return run(lambda: self.ifetch(name, version, out=out, after=after, base=base), timeout)

    def ifetch(
        self,
        name: str,
        version: int | None = None,
        *,
        out: Arrays = None,
        after: Version | int | None = None,
        base: Version | int | None = None,
    ) -> Operation[Version]:
        """Starts a `fetch`."""
        wanted = Wanted.of(version, after, base)
        if out is None:
            return _versions.fetch(self._native, name, wanted)
        return _versions.fetch_into(self._native, name, wanted, out)

    def expose(self, array: Array | Sequence[Array], *, writable: bool = False) -> Region:
        """Lets peers read an array or a list of them, and perhaps write them, until revoked."""
        arrays = _regions.as_list(array)
        views = [_arrays.in_place(array, writable=writable) for array in arrays]
        native = self._native.expose(views, writable)
        self._kept.add(native)
        return Region(native, self._kept, _arrays.watch(*arrays))

    def read_blocks(
        self,
        handle: bytes,
        remote: Numbers,
        out: Array | Sequence[Array],
        local: Numbers,
        timeout: Timeout = None,
        *,
        part: Part = None,
        notify: Notification = None,
        step: int | None = None,
    ) -> Any:
        """Reads the `remote` blocks of a peer's region into the `local` blocks of `out`.

        The first axis of each array counts blocks, and `out` has an array for each of the region's.
        `part` slices each remote block. `notify` is a key and an array, which the region's owner
        can `recv`, in `step`, after the last byte. It returns `out`.
        """
        start = functools.partial(self.iread_blocks, handle, remote, out, local)
        return run(lambda: start(part=part, notify=notify, step=step), timeout)

    def iread_blocks(
        self,
        handle: bytes,
        remote: Numbers,
        out: Array | Sequence[Array],
        local: Numbers,
        *,
        part: Part = None,
        notify: Notification = None,
        step: int | None = None,
    ) -> Operation[Any]:
        """Starts a `read_blocks`."""
        blocks, arrays = _regions.blocks(handle, remote, local, part), _regions.as_list(out)
        views = [_arrays.in_place(array, writable=True) for array in arrays]
        conclude = returning(out, _arrays.watch(*arrays))
        target = _regions.target(handle, notify, step)
        return Operation(self._native.read_blocks(target, blocks, views), conclude)

    def write_blocks(
        self,
        handle: bytes,
        remote: Numbers,
        arrays: Array | Sequence[Array],
        local: Numbers,
        timeout: Timeout = None,
        *,
        part: Part = None,
        notify: Notification = None,
        step: int | None = None,
    ) -> None:
        """As `read_blocks`, but from `arrays` to the region. It returns when all have landed."""
        start = functools.partial(self.iwrite_blocks, handle, remote, arrays, local)
        run(lambda: start(part=part, notify=notify, step=step), timeout)

    def iwrite_blocks(
        self,
        handle: bytes,
        remote: Numbers,
        arrays: Array | Sequence[Array],
        local: Numbers,
        *,
        part: Part = None,
        notify: Notification = None,
        step: int | None = None,
    ) -> Operation[None]:
        """Starts a `write_blocks`."""
        blocks = _regions.blocks(handle, remote, local, part)
        views = [_arrays.in_place(array, writable=False) for array in _regions.as_list(arrays)]
        target = _regions.target(handle, notify, step)
        return Operation(self._native.write_blocks(target, blocks, views), _nothing)

    def write_pages(
        self,
        handle: bytes,
        pages: Pages,
        array: Array,
        timeout: Timeout = None,
        *,
        notify: Notification = None,
        step: int | None = None,
    ) -> None:
        """Writes pages of a contiguous array to a peer's region, and returns when all have landed.

        Each page is a local offset, a remote offset and a length, in bytes. `notify` is a key and
        an array, which the region's owner can `recv`, in `step`, after the last byte.
        """
        run(lambda: self.iwrite_pages(handle, pages, array, notify=notify, step=step), timeout)

    def iwrite_pages(
        self,
        handle: bytes,
        pages: Pages,
        array: Array,
        *,
        notify: Notification = None,
        step: int | None = None,
    ) -> Operation[None]:
        """Starts a `write_pages`."""
        target, rows = _regions.target(handle, notify, step), _regions.rows(pages)
        view = _arrays.in_place(array, writable=False)
        return Operation(self._native.write_pages(target, rows, view), _nothing)

    def read_pages(
        self,
        handle: bytes,
        pages: Pages,
        out: Array,
        timeout: Timeout = None,
        *,
        notify: Notification = None,
        step: int | None = None,
    ) -> Array:
        """As `write_pages`, but from the region into `out`, which it returns."""
        return run(lambda: self.iread_pages(handle, pages, out, notify=notify, step=step), timeout)

    def iread_pages(
        self,
        handle: bytes,
        pages: Pages,
        out: Array,
        *,
        notify: Notification = None,
        step: int | None = None,
    ) -> Operation[Array]:
        """Starts a `read_pages`."""
        target, rows = _regions.target(handle, notify, step), _regions.rows(pages)
        view = _arrays.in_place(out, writable=True)
        conclude = returning(out, _arrays.watch(out))
        return Operation(self._native.read_pages(target, rows, view), conclude)

    def feed(self, name: str, workers: Iterable[int]) -> Feed:
        """The feed called `name` that `workers` serve. It takes no communication.

        Every rank that uses it must list the same workers in the same order. Trainers wait for
        those, while ranks that are not listed may serve it too, and come and go.
        """
        native = _native.Feed(self._native, name, list(workers))
        return Feed(native, self._kept, self._passes.setdefault(name, Counter()))

    def address(self) -> bytes:
        """What another node needs in order to `connect`. It is of no use without the token."""
        return self._native.address()

    def listen(self, addr: str) -> str:
        """Lets nodes `connect` to this one at `host:port`, and returns that. Port 0 is any."""
        return Operation(self._native.listen(addr), str).wait()

    @property
    def listening_at(self) -> str | None:
        """The `host:port` where this node last began to listen, if any."""
        return self._native.listening_at()

    def connect(self, address: bytes | str, timeout: Timeout = None) -> int:
        """Makes another node a peer, and returns this node's number for it.

        `address` is that node's `address()`, a handle of one of its regions, or a `host:port` where
        it listens. The other node learns of this one from `next_arrival`.
        """
        return self.iconnect(address).wait(timeout)

    def iconnect(self, address: bytes | str) -> Operation[int]:
        """Starts a `connect`."""
        if isinstance(address, str):
            return Operation(self._native.connect_to(address), int)
        if not isinstance(address, bytes | bytearray | memoryview):
            kind = type(address).__name__
            raise InvalidError(f'an address is bytes, or a string like "host:7100", not {kind}')
        address = bytes(address)
        # Stores hand text back as bytes. A node's own address never starts with a printable one.
        if address.isascii() and address and address.decode().isprintable():
            return self.iconnect(address.decode())
        return Operation(self._native.connect(address), int)

    def disconnect(self, peer: int, timeout: Timeout = None) -> None:
        """Parts from `peer` once it has the sends that have ended, and frees all that it held here.

        Whatever else is pending with it raises `PeerLostError`, at both ends.
        """
        self.idisconnect(peer).wait(timeout)

    def idisconnect(self, peer: int) -> Operation[None]:
        """Starts a `disconnect`."""
        return Operation(self._native.disconnect(peer), _nothing)

    def next_arrival(self, timeout: Timeout = None) -> int:
        """Waits for the next node to connect, or to join an elastic job, and returns its number."""
        return self.inext_arrival().wait(timeout)

    def inext_arrival(self) -> Operation[int]:
        """Starts a `next_arrival`."""
        return Operation(self._native.next_arrival(), int)

    def next_departure(self, timeout: Timeout = None) -> int:
        """Waits for the next peer to leave, disconnect or be lost, and returns its number."""
        return self.inext_departure().wait(timeout)

    def inext_departure(self) -> Operation[int]:
        """Starts a `next_departure`."""
        return Operation(self._native.next_departure(), int)

    def ranks(self) -> list[int]:
        """The job's ranks that this node knows of, left or not, and then its other peers."""
        return self._native.ranks()

    def close(self, timeout: Timeout = None) -> None:
        """Leaves the job, once this rank's sends and broadcasts have ended. All else fails.

        Leaving a `with` block calls this. Exiting without it waits only for completed sends.
        """
        self.iclose().wait(timeout)

    def iclose(self) -> Operation[None]:
        """Starts a `close`."""
        closing = Operation(self._native.close(), _nothing)
        self._kept.clear()
        return closing


def _nothing(_: object) -> None:
    return None
