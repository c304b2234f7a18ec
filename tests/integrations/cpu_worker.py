"""vLLM's worker for a CPU, with slow stand-ins for its kernels. They decode greedily, and only
serve to show which weights the model has."""

import checkpoint
import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker


def kernel(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def requests(states, starts):
    """Each one's row in the batch, its row in the state, and its tokens in the batch."""
    for row, state in enumerate(states.tolist()):
        yield row, state, slice(int(starts[row]), int(starts[row + 1]))


@kernel
def prepare_prefill_inputs_cpu(input_ids, _next, states, starts, tokens, prompt_len, computed):
    for _, state, span in requests(states, starts):
        if computed[state] < prompt_len[state]:
            input_ids[span] = tokens[state, computed[state] :][: span.stop - span.start]


@kernel
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for row, state, span in requests(states, starts):
        lengths[row] = computed[state] + span.stop - span.start
        positions[span] = torch.arange(computed[state], lengths[row])


@kernel
def combine_sampled_and_draft_tokens_cpu(input_ids, states, last, starts, lengths, prompt_len, *_):
    for row, state, span in requests(states, starts):
        if lengths[row] > prompt_len[state]:
            input_ids[span.stop - 1] = last[state].item()
    return starts[1 : len(states) + 1].long() - 1


@kernel
def post_update_cpu(
    states, computed, last, _counts, sampled, new, _rejected, starts, tokens, total
):
    for row, state, span in requests(states, starts):
        computed[state] += span.stop - span.start
        if new[row]:
            last[state] = tokens[state, total[state]] = sampled[row, 0]
            total[state] += 1


@kernel
def gather_block_table_cpu(table, output, states, *_):
    output[: len(states)] = table[states]


@kernel
def compute_slot_mapping_cpu(table, slots, states, starts, positions, block_size, _enabled, pad):
    slots.fill_(pad)
    for _, state, span in requests(states, starts):
        at = positions[span]
        slots[span] = table[state, at // block_size] * block_size + at % block_size


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(*_, **__):
    return torch.empty(0)


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    block_size = key_cache.shape[2]
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


@kernel
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, **batch):
    for row, length, span in requests(batch["seq_lens"], query_start_loc):
        blocks = batch["block_table"][row, : -(-length // key_cache.shape[2])]
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        heads = query[span].transpose(0, 1).float()
        visible = torch.ones(heads.shape[1], length, dtype=torch.bool).tril(length - heads.shape[1])
        output[span] = torch.nn.functional.scaled_dot_product_attention(
            heads, key, value, visible, scale=batch["scale"], enable_gqa=True
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
# On a CPU with AMX, vLLM would pack some weights for a kernel.
utils.check_cpu_sgl_kernel = lambda *_: False


class Worker(CPUWorker):
    def digests(self):
        return {name: checkpoint.digest(it) for name, it in self.get_model().named_parameters()}

    def received(self):
        """The bytes from each peer."""
        peers = self.weight_transfer_engine.node.stats()["peers"]
        return {peer["rank"]: peer["bytes_received"] for peer in peers}

    def fallbacks(self):
        plan = self.weight_transfer_engine._plan
        return plan and [name for name in plan.entries if plan.get_dest(name) is None]

    def hide_a_loader_from_the_plan(self):
        def load(parameter, weight):
            parameter.data.copy_(weight.flip(0).flip(0))

        dict(self.get_model().named_parameters())["model.norm.weight"].weight_loader = load
