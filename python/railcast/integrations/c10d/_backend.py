"""torch.distributed's calls, in terms of a group's."""

from __future__ import annotations

import asyncio
import contextlib
import queue
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ... import ClosedError, Error, MismatchError, Node, Operation, PeerLostError
from ._work import Waiter, Work, as_torchs_error

Tensors = list[Tensor]
Operations = list[Operation[Any]]

_OPS = {
    getattr(dist.ReduceOp, name.upper()): name.removeprefix("b")
    for name in ("sum", "product", "min", "max", "avg", "band", "bor", "bxor")
}
# How often a receive from any rank, or from this one, looks for its tensor.
_POLL_SECONDS = 0.001


class Backend(c10d.Backend):
    """One process group. `ranks` has the node's number for each of its members."""

    def __init__(self, node: Node, ranks: Sequence[int], options: Any, *, owns_node: bool) -> None:
        super().__init__(options.group_rank, options.group_size)
        self.node, self.is_open = node, True
        self._ranks, self._me, self._owns_node = list(ranks), options.group_rank, owns_node
        self._name, self._timeout = options.group_id, options.timeout
        self._group = node.group(ranks, name=f"torch {self._name}")
        self._to_self: dict[int, queue.SimpleQueue[Tensor]] = defaultdict(queue.SimpleQueue)
        self._waiter = Waiter()

    def getBackendName(self) -> str:
        return "railcast"

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def barrier(self, opts: Any) -> Work:
        return self._run(lambda: [self._group.ibarrier()], [], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        def start() -> Operations:
            # torch has no way to resume one that has timed out.
            self._group.skip_broadcast()
            return [
                self._group.ibroadcast(_plain(it), self._ranks[opts.rootRank]) for it in tensors
            ]

        return self._run(start, tensors, opts)

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        reduce = self._group.iall_reduce
        return self._run(lambda: [reduce(_plain(it), _op(opts)) for it in tensors], tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        is_root = opts.rootRank == self._me
        return self.allreduce(tensors if is_root else [it.clone() for it in tensors], opts)

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([out], [tensor], opts)

    def all_gather_single_coalesced(self, outs: Tensors, tensors: Tensors, opts: Any) -> Work:
        pairs, gather = zip(tensors, outs, strict=True), self._group.iall_gather
        return self._run(lambda: [gather(_plain(a), _plain(b)) for a, b in pairs], outs, opts)

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([out], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outs: Tensors, tensors: Tensors, opts: Any) -> Work:
        pairs, scatter = zip(tensors, outs, strict=True), self._group.ireduce_scatter
        return self._run(
            lambda: [scatter(_plain(a), _plain(b), _op(opts)) for a, b in pairs], outs, opts
        )

    def reduce_scatter(self, outs: Tensors, lists: list[Tensors], opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced(outs, [torch.stack(it) for it in lists], opts)

    def alltoall(self, outs: Tensors, tensors: Tensors, opts: Any) -> Work:
        return self._run(lambda: [self._exchange(tensors, outs)], outs, opts)

    def all_to_all_single(
        self, out: Tensor, tensor: Tensor, out_sizes: list[int], sizes: list[int], opts: Any
    ) -> Work:
        tensors, outs = self._split(tensor, sizes), self._split(out, out_sizes)
        return self._run(lambda: [self._exchange(tensors, outs)], [out], opts)

    def allgather(self, lists: list[Tensors], tensors: Tensors, opts: Any) -> Work:
        pairs, size = zip(tensors, lists, strict=True), len(self._ranks)
        outs = [out for outs in lists for out in outs]
        return self._run(lambda: [self._exchange([a] * size, b) for a, b in pairs], outs, opts)

    def allgather_coalesced(self, by_rank: list[Tensors], tensors: Tensors, opts: Any) -> Work:
        return self.allgather([list(outs) for outs in zip(*by_rank, strict=True)], tensors, opts)

    def gather(self, lists: list[Tensors], tensors: Tensors, opts: Any) -> Work:
        outs = lists[0] if opts.rootRank == self._me else self._only_for(None, tensors[0])
        return self.alltoall(outs, self._only_for(opts.rootRank, tensors[0]), opts)

    def scatter(self, outs: Tensors, lists: list[Tensors], opts: Any) -> Work:
        tensors = lists[0] if opts.rootRank == self._me else self._only_for(None, outs[0])
        return self._run(
            lambda: [self._exchange(tensors, self._only_for(opts.rootRank, outs[0]))], outs, opts
        )

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        flat = _plain(tensors[0]).reshape(-1)
        if peer == self._me:
            self._to_self[tag].put(flat.clone())
            return Work(tensors)
        return self._run(
            lambda: [self.node.isend(self._ranks[peer], self._key(tag), flat)], tensors
        )

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        out = _plain(tensors[0])
        if peer == self._me:
            return self._copy_when(lambda: self._from_self(tag), tensors)
        if not out.is_contiguous():
            return self._recv_from_first([peer], tensors, tag)
        rank, key = self._ranks[peer], self._key(tag)
        return self._run(lambda: [self.node.irecv(rank, key, out.view(-1))], tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        peers = [peer for peer in range(len(self._ranks)) if peer != self._me]
        return self._recv_from_first(peers, tensors, tag)

    def shutdown(self) -> None:
        self._close(waits=True)

    def abort(self) -> None:
        self._close(waits=False)

    def _close(self, *, waits: bool) -> None:
        if self.is_open:
            self.is_open = False
            self._waiter.close(waits=waits)
            closing = self.node.iclose() if self._owns_node else None
            if closing and waits:
                # The calls have reported their own losses.
                with contextlib.suppress(Error):
                    closing.wait(self._timeout)

    def _run(self, start: Callable[[], Operations], tensors: Tensors, opts: Any = None) -> Work:
        """A caller that is about to wait does so here, and so need not hear from a thread."""
        timeout = self._timeout if opts is None or opts.timeout <= timedelta() else opts.timeout
        with as_torchs_error():
            self._check_open()
            operations = start()
            if opts is None or opts.asyncOp:
                return self._waiter.start(_wait_for(operations, timeout), tensors)
            for operation in operations:
                operation.wait(timeout)
        return Work(tensors)

    def _recv_from_first(self, peers: list[int], tensors: Tensors, tag: int) -> Work:
        receives = {peer: self.node.irecv(self._ranks[peer], self._key(tag)) for peer in peers}
        return self._copy_when(lambda: _first_of(receives), tensors)

    def _copy_when(
        self, receive: Callable[[], Awaitable[tuple[int, Tensor]]], tensors: Tensors
    ) -> Work:
        async def copy() -> int:
            out = _plain(tensors[0])
            [(source, came)] = await _wait_for([receive()], self._timeout)
            if (came.dtype, came.numel()) != (out.dtype, out.numel()):
                sent, expected = (f"{it.dtype}[{it.numel()}]" for it in (came, out))
                raise MismatchError(f"{sent} was sent, but the receiver expects {expected}")
            out.copy_(came.view(out.shape))
            return int(source)

        self._check_open()
        return self._waiter.start(copy(), tensors)

    def _check_open(self) -> None:
        if not self.is_open:
            raise ClosedError("the process group has been destroyed")

    def _exchange(self, tensors: Sequence[Tensor], outs: Sequence[Tensor]) -> Operation[Any]:
        return self._group.iall_to_all([*map(_plain, tensors)], [*map(_plain, outs)])

    def _only_for(self, rank: int | None, tensor: Tensor) -> Tensors:
        nothing = tensor.new_empty(0)
        return [tensor if other == rank else nothing for other in range(len(self._ranks))]

    def _split(self, tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        size = len(self._ranks)
        parts: Sequence[Tensor] = tensor.data.split(sizes or [len(tensor) // size] * size)
        return parts

    def _key(self, tag: int) -> str:
        return f"torch {self._name} tag {tag}"

    async def _from_self(self, tag: int) -> tuple[int, Tensor]:
        while self._to_self[tag].empty():
            await asyncio.sleep(_POLL_SECONDS)
        return self._me, self._to_self[tag].get()


async def _wait_for(operations: Sequence[Any], timeout: timedelta) -> list[Any]:
    try:
        return [await asyncio.wait_for(it, timeout.total_seconds()) for it in operations]
    except asyncio.TimeoutError:
        raise TimeoutError(f"timed out after {timeout.total_seconds()} s") from None
    finally:
        for operation in operations:
            operation.close()


async def _first_of(receives: dict[int, Operation[Any]]) -> tuple[int, Tensor]:
    """The others lose nothing, since they are given up before they are seen to be done."""
    try:
        while True:
            if (peer := next((peer for peer, it in receives.items() if it.done()), None)) is None:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            try:
                return peer, receives.pop(peer).wait()
            except PeerLostError:
                if not receives:
                    raise
    finally:
        for receive in receives.values():
            receive.cancel()


def _plain(tensor: Tensor) -> Tensor:
    """As with torch's own back ends, autograd hears of no write."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def _op(opts: Any) -> Any:
    op = opts.reduceOp.op
    return _OPS.get(op) or str(op)
