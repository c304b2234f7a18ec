"""torch.distributed's calls, in terms of a group's."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ... import ClosedError, Error, MismatchError, Node, Operation
from ._work import Waiter, Work, as_torchs_error

Tensors = list[Tensor]
Operations = list[Operation[Any]]

_OPS = {
    getattr(dist.ReduceOp, name.upper()): name.removeprefix("b")
    for name in ("sum", "product", "min", "max", "avg", "band", "bor", "bxor")
}


class Backend(c10d.Backend):
    """One process group. `ranks` has the node's number for each of its members."""

    # Without these, torch's own properties call themselves until it crashes.
    supports_coalescing = supports_reconfigure = supports_shrinking = False
    supports_splitting = supports_time_estimate = supports_window = False

    def __init__(self, node: Node, ranks: Sequence[int], options: Any, *, owns_node: bool) -> None:
        super().__init__(options.group_rank, options.group_size)
        self.node, self.is_open = node, True
        self._ranks, self._me, self._owns_node = list(ranks), options.group_rank, owns_node
        self._name, self._timeout = options.group_id, options.timeout
        self._group = node.group(ranks, name=f"torch {self._name}")
        self._waiter = Waiter()
        # Subgroups share the node's steps.
        self._step, self._turns = zlib.crc32(str(self._name).encode()) << 32, 0

    def getBackendName(self) -> str:
        return "railcast"

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def barrier(self, opts: Any) -> Work:
        return self._run(lambda: [self._group.ibarrier()], [], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        """A barrier has it take its turn among the collectives, and compares it with theirs."""
        [tensor], root = tensors, self._ranks[opts.rootRank]
        label = f"broadcast of {_describe(tensor)} from rank {opts.rootRank}"
        step = self._step + (self._turns & 0xFFFFFFFF)

        def start() -> Operations:
            agreed = self._group._labelled(label).ibarrier()
            return [agreed, self._group.ibroadcast(_plain(tensor), root, step=step)]

        # torch has no way to resume one that has failed.
        return self._run(start, tensors, opts, lambda why: self.node.abort_step(step, why))

    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        reduce = self._group.iall_reduce
        return self._run(lambda: [reduce(_plain(it), _op(opts)) for it in tensors], tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        [tensor], op = tensors, _op(opts)
        group = self._group._labelled(
            f"reduce by {op} of {_describe(tensor)} to rank {opts.rootRank}"
        )
        reduced = _plain(tensor if opts.rootRank == self._me else tensor.clone())
        return self._run(lambda: [group.iall_reduce(reduced, op)], tensors, opts)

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
        return self._run(
            lambda: [self._exchange([a] * size, b, "all_gather") for a, b in pairs], outs, opts
        )

    def allgather_coalesced(self, by_rank: list[Tensors], tensors: Tensors, opts: Any) -> Work:
        return self.allgather([list(outs) for outs in zip(*by_rank, strict=True)], tensors, opts)

    def gather(self, lists: list[Tensors], tensors: Tensors, opts: Any) -> Work:
        outs = lists[0] if opts.rootRank == self._me else self._only_for(None, tensors[0])
        sent = self._only_for(opts.rootRank, tensors[0])
        label = f"gather of {_describe(tensors[0])} to rank {opts.rootRank}"
        return self._run(lambda: [self._exchange(sent, outs, label)], outs, opts)

    def scatter(self, outs: Tensors, lists: list[Tensors], opts: Any) -> Work:
        tensors = lists[0] if opts.rootRank == self._me else self._only_for(None, outs[0])
        filled = self._only_for(opts.rootRank, outs[0])
        label = f"scatter of {_describe(outs[0])} from rank {opts.rootRank}"
        return self._run(lambda: [self._exchange(tensors, filled, label)], outs, opts)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        flat = _plain(tensors[0]).reshape(-1)
        return self._run(
            lambda: [self.node.isend(self._ranks[peer], self._key(tag), flat)], tensors
        )

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        out = _plain(tensors[0])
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

    def _run(
        self,
        start: Callable[[], Operations],
        tensors: Tensors,
        opts: Any = None,
        on_failure: Callable[[str], None] = lambda _: None,
    ) -> Work:
        """A caller that is about to wait does so here, and so need not hear from a thread.

        Only collectives have `opts`.
        """
        timeout = self._timeout if opts is None or opts.timeout <= timedelta() else opts.timeout
        self._turns += opts is not None
        with as_torchs_error():
            self._check_open()
            operations = start()
            if opts is None or opts.asyncOp:
                return self._waiter.start(_wait_for(operations, timeout, on_failure), tensors)
            with _ending(operations, on_failure):
                for operation in operations:
                    operation.wait(timeout)
        return Work(tensors)

    def _recv_from_first(self, peers: list[int], tensors: Tensors, tag: int) -> Work:
        async def copy() -> int:
            out = _plain(tensors[0])
            [(source, came)] = await _wait_for([receive], self._timeout)
            if (sent := _describe(came)) != (expected := _describe(out)):
                raise MismatchError(f"{sent} was sent, but the receiver expects {expected}")
            out.copy_(came.view(out.shape))
            return self._ranks.index(source)

        self._check_open()
        receive = self.node.irecv_any([self._ranks[peer] for peer in peers], self._key(tag))
        return self._waiter.start(copy(), tensors)

    def _check_open(self) -> None:
        if not self.is_open:
            raise ClosedError("the process group has been destroyed")

    def _exchange(
        self, tensors: Sequence[Tensor], outs: Sequence[Tensor], label: str = ""
    ) -> Operation[Any]:
        return self._group._labelled(label).iall_to_all(
            [*map(_plain, tensors)], [*map(_plain, outs)]
        )

    def _only_for(self, rank: int | None, tensor: Tensor) -> Tensors:
        nothing = tensor.new_empty(0)
        return [tensor if other == rank else nothing for other in range(len(self._ranks))]

    def _split(self, tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        size = len(self._ranks)
        parts: Sequence[Tensor] = tensor.data.split(sizes or [len(tensor) // size] * size)
        return parts

    def _key(self, tag: int) -> str:
        return f"torch {self._name} tag {tag}"


async def _wait_for(
    operations: Operations, timeout: timedelta, on_failure: Callable[[str], None] = lambda _: None
) -> list[Any]:
    with _ending(operations, on_failure):
        try:
            return [await asyncio.wait_for(it, timeout.total_seconds()) for it in operations]
        except asyncio.TimeoutError:
            raise TimeoutError(f"timed out after {timeout.total_seconds()} s") from None


@contextlib.contextmanager
def _ending(operations: Operations, on_failure: Callable[[str], None]) -> Iterator[None]:
    """Gives the caller its tensors back, however the block ends."""
    try:
        yield
    except BaseException as error:
        on_failure(ascii(error))
        for operation in operations:
            operation.close()
        raise


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{tensor.numel()}]"


def _plain(tensor: Tensor) -> Tensor:
    """As with torch's own back ends, autograd hears of no write."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def _op(opts: Any) -> Any:
    op = opts.reduceOp.op
    return _OPS.get(op) or str(op)
