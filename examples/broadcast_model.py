"""Gives randomly initialised copies of a language model the weights of rank 0's trained one.

pip install torch transformers
torchrun --nproc-per-node 4 examples/broadcast_model.py [MODEL]
"""

import sys
import time

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import railcast

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    model = AutoModelForCausalLM.from_pretrained(name).eval()
else:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).eval()


def ranks_that_agree() -> int:
    """How many ranks compute exactly rank 0's logits. Gloo carries these."""
    with torch.no_grad():
        logits = model(torch.arange(100, 116)[None]).logits
    everyone = [torch.empty_like(logits) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, logits)
    return sum(torch.equal(theirs, everyone[0]) for theirs in everyone)


with railcast.join_torch() as node:
    before = ranks_that_agree()
    start = time.perf_counter()
    weights = node.broadcast(model.state_dict())
    seconds = time.perf_counter() - start
    after = ranks_that_agree()

dist.destroy_process_group()
if node.rank == 0:
    print(
        f"sent {sum(weight.nbytes for weight in weights.values()) / 1e6:.0f} MB in {seconds:.2f} s"
    )
    print(f"ranks with rank 0's logits: {before} before, {after} of {node.world_size} after")
sys.exit(after != node.world_size)
