"""Real FSDP2 ranks update real vLLM replicas, which find the engine by its entry point."""

import contextlib
import functools
import os
import signal

import checkpoint
import pytest
import torch
import torch.distributed as dist
from remote import spawn, together

PROMPTS = ["The capital of France is", "One, two, three,"]
MODEL_BYTES = 269_030_016


os.environ.update(
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_WORKER_MULTIPROC_METHOD="spawn",
)


class Replica:
    """An `LLM`, with the methods of its client."""

    def __init__(self, ranks, load_format):
        from vllm import LLM
        from vllm.distributed.weight_transfer.clients import LLMWeightSyncClient

        self.llm = LLM(
            checkpoint.folder(),
            weight_transfer_config={"backend": "railcast"},
            tensor_parallel_size=ranks,
            load_format=load_format,
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
            kernel_config={"enable_jit_warmup": False},
            enable_prefix_caching=False,
            kv_cache_memory_bytes=64 << 20,
            max_model_len=128,
        )
        self.client, self.is_doomed = LLMWeightSyncClient(self.llm), False

    def __getattr__(self, name):
        return getattr(self.client, name)

    def update_weights(self, info):
        if self.is_doomed:
            os.kill(os.getpid(), signal.SIGKILL)
        self.client.update_weights(info)

    def die_in_the_next_update(self):
        self.is_doomed = True

    def ask(self, method):
        return self.llm.collective_rpc(method)

    def generate(self):
        from vllm import SamplingParams

        outputs = self.llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=8))
        return [output.outputs[0].text for output in outputs]


class Trainer:
    def __init__(self, rank, store):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from transformers import AutoModelForCausalLM

        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint.folder(), dtype=torch.float32)
        mesh = init_device_mesh("cpu", (2,))
        for module in *self.model.model.layers, self.model:
            fully_shard(module, mesh=mesh)

    def connect(self, client, is_gathered=False, **options):
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.base import ModuleSource

        from railcast.integrations.vllm import TrainerInitInfo

        source = ModuleSource(self.model)
        source.implements_iter_local = lambda: not is_gathered
        info = TrainerInitInfo(rank=dist.get_rank() if dist.is_initialized() else 0, **options)
        self.engine = WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def address(self):
        return self.engine.node.address().hex()

    def break_the_source_once(self):
        def fail():
            del self.engine.source.iter_local
            raise MemoryError

        self.engine.source.iter_local = fail

    def count_replicas(self):
        return len(self.engine.replicas)

    def negate_a_few(self):
        for weight in self.model.parameters():
            weight.detach().to_local().view(-1)[::50].neg_()

    def rename(self, old, new):
        self.model.model._modules[new] = self.model.model._modules.pop(old)


class LoneTrainer(Trainer):
    """With no torch.distributed."""

    def __init__(self, client):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(checkpoint.folder())
        self.connect(client)


class Trainers:
    def __init__(self, ranks):
        self.ranks = ranks

    def attempt(self, name, *arguments, **keywords):
        calls = (functools.partial(it.call, name, *arguments, **keywords) for it in self.ranks)
        return together(*calls)

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            results = self.attempt(name, *arguments, **keywords)
            for error in filter(lambda it: isinstance(it, Exception), results):
                raise error
            return results[0]

        return call


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    with spawn(Trainer, 0, store) as first, spawn(Trainer, 1, store) as second:
        yield Trainers([first, second])


@functools.cache
def as_vllm_loads_it(ranks):
    with spawn(Replica, ranks, "auto") as replica:
        return replica.ask("digests"), replica.generate()


def received(replica):
    return [sum(peers.values()) for peers in replica.ask("received")]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_replica_with_dummy_weights_becomes_one_that_has_loaded_them(trainers, ranks):
    with spawn(Replica, ranks, "dummy") as replica:
        digests, text = as_vllm_loads_it(ranks)
        assert "Paris" in text[0] and replica.generate() != text
        trainers.connect(replica)
        trainers.send_weights()
        assert replica.ask("digests") == digests
        assert replica.generate() == text
        assert replica.ask("fallbacks") == [[]] * ranks
        # Each rank has got only its own boxes, as bfloat16.
        assert all(1 <= it / (MODEL_BYTES / ranks) < 1.05 for it in received(replica))
        trainers.shutdown()


def test_replicas_take_deltas_start_late_relay_and_die(trainers):
    digests, text = as_vllm_loads_it(1)
    with contextlib.ExitStack() as stack:
        steady, late = (stack.enter_context(spawn(Replica, 1, "dummy")) for _ in range(2))
        trainers.connect(steady, dtype=torch.bfloat16, delta=True)
        trainers.send_weights()
        [before] = received(steady)
        trainers.negate_a_few()
        trainers.send_weights()
        assert received(steady)[0] - before < MODEL_BYTES / 10
        assert steady.ask("digests") != digests

        # A replica relays until its update is finished, so this one is held at that point.
        steady.start_weight_update()
        steady.update_weights({"address": trainers.address(), "version": 2})
        late.ask("hide_a_loader_from_the_plan")
        trainers.add_replica(late)
        steady.finish_weight_update()
        assert late.ask("digests") == steady.ask("digests")
        assert late.ask("fallbacks") == [["model.norm.weight"]]
        assert max(late.ask("received")[0].values()) > MODEL_BYTES * 0.9

        # Neither an update that is left open nor a rank that raises costs more than one attempt.
        late.start_weight_update()
        trainers.ranks[1].break_the_source_once()
        first, second = trainers.attempt("send_weights")
        assert "rank 1 says why" in str(first) and "MemoryError" in str(second)

        steady.die_in_the_next_update()
        trainers.negate_a_few()
        trainers.send_weights()
        assert trainers.count_replicas() == 1
        assert (late.ask("digests"), late.generate()) == (digests, text)
        trainers.shutdown()


def test_a_model_with_no_plan_takes_gathered_weights_and_a_misfit_raises(trainers):
    with spawn(Replica, 1, "dummy", VLLM_RELOAD_MODE="layerwise") as replica:
        with spawn(LoneTrainer, replica) as earlier:
            earlier.send_weights()
        assert replica.ask("digests") == as_vllm_loads_it(1)[0]
        trainers.connect(replica, is_gathered=True)
        trainers.negate_a_few()
        trainers.send_weights()
        assert replica.ask("digests") != as_vllm_loads_it(1)[0]
        trainers.negate_a_few()
        trainers.send_weights()
        assert replica.ask("fallbacks") == [None]
        assert (replica.ask("digests"), replica.generate()) == as_vllm_loads_it(1)
        trainers.shutdown()

        trainers.rename("norm", "misspelt")
        trainers.connect(replica)
        first, second = trainers.attempt("send_weights")
        trainers.rename("misspelt", "norm")
        assert "misspelt" in str(first) and "rank 0 says why" in str(second)
        assert trainers.count_replicas() == 1
