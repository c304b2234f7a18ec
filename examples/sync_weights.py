"""Syncs a language model from two fp32 FSDP2 ranks to bf16 tensor-parallel replicas.

    pip install torch transformers
    python examples/sync_weights.py

That starts the trainer and two replicas, each under its own torchrun. One replica is killed in the
middle of the second update, and a third starts late. Before the last update, the whole trainer is
killed and started again. After each, a replica compares its logits with those of the weights that
the trainer has gathered and saved.
"""

import argparse
import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import railcast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINERS, STEPS = 2, 4
CONDUCTOR = TRAINERS  # the first to join late
TOKENS = torch.arange(100, 116)[None]
WHOLE = StateDictOptions(full_state_dict=True)


def train(folder: Path) -> None:
    mesh = init_device_mesh("cpu", (TRAINERS,))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if checkpoints := sorted(folder.glob("*.pt")):
        model.load_state_dict(torch.load(checkpoints[-1]))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    with railcast.join(elastic=True) as node:
        while node.next_arrival() != CONDUCTOR:
            pass
        node.send(CONDUCTOR, "pid", os.getpid())
        while step := node.recv(CONDUCTOR, "step"):
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            gathered = get_model_state_dict(model, options=WHOLE)
            if node.rank == 0:
                torch.save(gathered, folder / f"{step}.pt")

            weights = model.state_dict()
            node.publish(
                "policy", step, weights, ranks=range(TRAINERS), dtype=torch.bfloat16, delta=True
            )


def serve(folder: Path, first: int, dies_at: int | None) -> None:
    model, reference = tensor_parallel_model(), tensor_parallel_model()
    version = None
    with railcast.join_late() as node:
        for step in range(first, STEPS + 1):
            before = received(node)
            if step == dies_at:
                die_while_fetching(node, step, model)
            while True:
                try:
                    version = node.fetch("policy", step, out=model.state_dict(), base=version)
                    break
                except railcast.PeerLostError:
                    node.next_arrival()

            gathered = torch.load(folder / f"{step}.pt", mmap=True)
            gathered = {name: weight.bfloat16() for name, weight in gathered.items()}
            set_model_state_dict(reference, gathered, options=WHOLE)
            with torch.no_grad():
                is_identical = torch.equal(model(TOKENS).logits, reference(TOKENS).logits)
            if dist.get_rank() == 0:
                megabytes = (received(node) - before) / 1e6
                print(f"version {step}, {megabytes:.1f} MB to a rank, identical: {is_identical}")


def die_while_fetching(node: railcast.Node, step: int, model: torch.nn.Module) -> None:
    before, fetch = received(node), node.ifetch("policy", step, out=model.state_dict())
    while received(node) < before + 20e6:
        assert not fetch.done()
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGKILL)


def tensor_parallel_model() -> torch.nn.Module:
    """With random weights."""
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(MODEL), dtype=torch.bfloat16
    )
    columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan, src_data_rank=None)
    return model.eval()


def received(node: railcast.Node) -> int:
    return sum(peer["bytes_received"] for peer in node.stats()["peers"])


def run_everything() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        os.environ["RAILCAST_ADDR"] = f"127.0.0.1:{unused.getsockname()[1]}"
    os.environ.update(RAILCAST_TOKEN=secrets.token_hex(16), OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())

        def launch(ranks: int, *arguments: str, stderr: int | None = None) -> subprocess.Popen[str]:
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
            command = [*torchrun, __file__, f"--folder={folder}", *arguments]
            job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True)
            cleanup.enter_context(job)
            cleanup.callback(job.terminate)
            return job

        def expect(name: str, ending: str) -> None:
            line = replicas[name].stdout.readline().strip() or "has died"
            print(f"{name} replica: {line}")
            if not line.endswith(ending):
                sys.exit(1)

        trainer = launch(TRAINERS, "train")
        # This process joins first, and tells the trainers when to step.
        with railcast.join_late() as node:
            # The model has nine heads, and three for keys and values.
            replicas = {
                "steady": launch(3, "serve"),
                "doomed": launch(3, "serve", "--dies-at=2", stderr=subprocess.DEVNULL),
            }
            for step in range(1, STEPS + 1):
                if step == STEPS:
                    for rank in range(TRAINERS):
                        os.kill(node.recv(rank, "pid"), signal.SIGKILL)
                    trainer.wait()
                    print("the trainer has been killed, and starts again")
                    trainer = launch(TRAINERS, "train")
                    away = set(range(TRAINERS))
                    while away:
                        away.discard(node.next_arrival())
                for rank in range(TRAINERS):
                    node.send(rank, "step", step)
                if step == 2:
                    expect("doomed", "has died")
                    del replicas["doomed"]
                    replicas["late"] = launch(3, "serve", "--first=2")
                for name in replicas:
                    expect(name, "identical: True")
            for rank in range(TRAINERS):
                node.send(rank, "step", None)
        return max(abs(job.wait()) for job in (trainer, *replicas.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", nargs="?", choices=["train", "serve"])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--first", type=int, default=1)
    parser.add_argument("--dies-at", type=int)
    options = parser.parse_args()
    if options.role is None:
        sys.exit(run_everything())
    dist.init_process_group("gloo")
    if options.role == "train":
        train(options.folder)
    else:
        serve(options.folder, options.first, options.dies_at)
    dist.destroy_process_group()
