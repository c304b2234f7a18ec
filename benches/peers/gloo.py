"""torch.distributed with Gloo. Usage: gloo.py TRANSPORT-LABEL RENDEZVOUS-FILE

Start one per rank, with RANK, WORLD_SIZE and GLOO_SOCKET_IFNAME set.
"""

import os
import sys

import bench
import torch
import torch.distributed as dist


class Gloo:
    def __init__(self) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.pool = bench.allocate()
        self.word = torch.zeros(1, dtype=torch.int64)

    def share(self, flag: bool) -> bool:
        self.word[0] = flag
        dist.broadcast(self.word, 0)
        return bool(self.word)

    def acknowledge(self) -> None:
        if self.rank != 0:
            dist.send(self.word, 0)
        else:
            for peer in range(1, self.ranks):
                dist.recv(self.word, peer)

    def prepare(self, name: str, size: int, offsets: bench.Offsets) -> bench.Round:
        starts = [target if self.rank else source for source, target in offsets]
        tensors = [torch.from_numpy(self.pool[at : at + size]) for at in starts]
        post = dist.irecv if self.rank else dist.isend

        def one_round() -> None:
            if name == "broadcast":
                dist.broadcast(tensors[0], 0)
            else:
                for work in [post(tensor, 1 - self.rank) for tensor in tensors]:
                    work.wait()
            self.acknowledge()

        return one_round


if __name__ == "__main__":
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=ranks)
    bench.run_workloads(Gloo(), f"gloo-torch-{torch.__version__}", sys.argv[1])
    dist.barrier()
    dist.destroy_process_group()
