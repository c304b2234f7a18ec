"""The request of examples/kv_cache.py, by railcast and by NIXL in turn, in the same processes.

    python benches/blocks.py

Needs torch, nixl-cu12, and railcast installed from a release build. Both read, and both write.
NIXL has its memory registered and a descriptor for every block prepared beforehand, so that a
request is one `make_prepped_xfer`. Both its ends poll.
"""

import os
import sys
from pathlib import Path

import nixl_cu12 as nixl
import numpy as np
import rounds
import torch

import railcast

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import kv_cache
from kv_cache import BLOCKS, DECODE, PREFILL

UCX = {
    "shm": {"UCX_TLS": "sm", "UCX_MM_ERROR_HANDLING": "y"},
    "tcp": {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"},
}


class Request:
    """One end of the request. It has the decode rank's `heads`, whose cache has no others."""

    def __init__(self, node: railcast.Node, heads: range) -> None:
        self.node, self.heads, self.peer = node, heads, 1 - node.rank
        self.blocks = [kv_cache.free_blocks(rank) for rank in (PREFILL, DECODE)]
        self.cache = kv_cache.new_cache(len(heads) if node.rank == DECODE else kv_cache.HEADS)
        self.part = np.s_[heads.start : heads.stop]
        self.moved = self.cache
        if node.rank == PREFILL:
            self.moved = [array[:, self.part] for array in self.cache]
            for number, array in enumerate(self.cache):
                array[self.blocks[PREFILL]] = kv_cache.attend(number)

    def swap(self, ours: dict[str, object]) -> dict:
        sending = self.node.isend(self.peer, "swap", ours)
        theirs = self.node.recv(self.peer, "swap")
        sending.wait()
        return theirs

    def check(self, one_round: rounds.Round) -> None:
        if self.node.rank == DECODE:
            torch._foreach_zero_(self.cache)
        self.swap({})
        one_round()
        if self.node.rank == DECODE:
            assert kv_cache.is_whole(self.cache, self.blocks[DECODE], self.heads)


class Railcast:
    def __init__(self, request: Request) -> None:
        self.request, self.node = request, request.node
        self.region = self.node.expose(request.cache, writable=self.node.rank == DECODE)
        self.handle = request.swap({"handle": self.region.handle})["handle"]

    def read(self) -> None:
        request, (remote, local) = self.request, self.request.blocks
        if self.node.rank == PREFILL:
            self.node.recv(DECODE, "done")
            return
        self.node.read_blocks(
            self.handle, remote, request.cache, local, part=request.part, notify=("done", b"1")
        )

    def write(self) -> None:
        request, (local, remote) = self.request, self.request.blocks
        if self.node.rank == DECODE:
            self.node.recv(PREFILL, "done")
            return
        self.node.write_blocks(self.handle, remote, request.moved, local, notify=("done", b"1"))


class Nixl:
    def __init__(self, request: Request, name: str) -> None:
        self.request, rank = request, request.node.rank
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
        self.agent = nixl.nixl_agent(f"{name} {rank}", config)
        self.agent.register_memory(
            [(it.data_ptr(), it.nbytes, 0, "") for it in request.cache], "DRAM"
        )
        blocks = [block for array in request.moved for block in array]
        ours = np.array([(block.data_ptr(), block.nbytes, 0) for block in blocks], np.uint64)
        theirs = request.swap({"metadata": self.agent.get_agent_metadata(), "blocks": ours})
        peer = self.agent.add_remote_agent(theirs["metadata"])
        self.ours = self.agent.prep_xfer_dlist("NIXL_INIT_AGENT", ours, "DRAM")
        self.theirs = self.agent.prep_xfer_dlist(peer, theirs["blocks"], "DRAM")

    def indices(self, rank: int) -> np.ndarray:
        firsts = BLOCKS * np.arange(len(self.request.cache), dtype=np.int32)
        return np.add.outer(firsts, np.array(self.request.blocks[rank], np.int32)).ravel()

    def move(self, operation: str, initiator: int) -> None:
        if self.request.node.rank != initiator:
            while not self.agent.get_new_notifs():
                pass
            return
        ours, theirs = self.indices(initiator), self.indices(1 - initiator)
        handle = self.agent.make_prepped_xfer(operation, self.ours, ours, self.theirs, theirs, b"1")
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        assert state == "DONE"
        self.agent.release_xfer_handle(handle)

    def read(self) -> None:
        self.move("READ", DECODE)

    def write(self) -> None:
        self.move("WRITE", PREFILL)


def run_rank() -> None:
    with railcast.join() as node:
        for name, heads in kv_cache.SHARES.items():
            request = Request(node, heads)
            ours, theirs = Railcast(request), Nixl(request, name)
            contestants = {"read": ours.read, "write": ours.write}
            contestants |= {"NIXL read": theirs.read, "NIXL write": theirs.write}
            for one_round in contestants.values():
                request.check(one_round)
            rounds.take_turns(node, name, contestants)
    os._exit(0)  # The libnl bundled in NIXL's wheel can crash in its exit handler.


def compare() -> None:
    head = ["Over", "Request", "`read_blocks`", "`write_blocks`", "NIXL's read", "NIXL's write"]
    rounds.print_head(*head, "Read to read", "Write to write", "Read to NIXL's write")
    pairs = [("read", "NIXL read"), ("write", "NIXL write"), ("read", "NIXL write")]
    for provider, variables in UCX.items():
        results = rounds.launch(provider, __file__, NIXL_LOG_LEVEL="WARN", **variables)
        for work, runs in results.items():
            cells = [rounds.milliseconds(runs, name) for name in runs[0]]
            for ours, theirs in pairs:
                cells.append(rounds.spread([times[theirs] / times[ours] for times in runs]))
            rounds.print_row(provider, work, *cells)


if __name__ == "__main__":
    run_rank() if sys.argv[1:] == ["--rank"] else compare()
