"""The kernels that vLLM's CPU runner calls, in plain PyTorch. They sample by temperature only."""

import itertools

import torch
from vllm import _cpu_ops

torch.ops._C.init_cpu_memory_env = lambda nodes: None


def kernel(function):
    setattr(_cpu_ops, function.__name__, function)


def requests(rows, starts):
    """Each request's place in the batch, its row in the runner's tables, and its tokens' range."""
    starts = starts.tolist()
    return [(at, row, starts[at], starts[at + 1]) for at, row in enumerate(rows.tolist())]


@kernel
def gather_block_table_cpu(table, out, rows, block_counts, padded):
    for at, row in enumerate(rows.tolist()):
        count = int(block_counts[row])
        out[at, :count] = table[row, :count]


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, row, start, end in requests(rows, starts) if enabled else ():
        own = positions[start:end]
        slots[start:end] = table[row, own // block_size].long() * block_size + own % block_size


@kernel
def prepare_prefill_inputs_cpu(ids, following, rows, starts, tokens, prefill_lengths, computed):
    for _, row, start, end in requests(rows, starts):
        first, length = int(computed[row]), int(prefill_lengths[row])
        last = first + end - start
        if first < length:
            ids[start:end] = tokens[row, first:last]
            following[..., row] = tokens[row, last] if last < length else 0


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for at, row, start, end in requests(rows, starts):
        first = int(computed[row])
        lengths[at] = first + end - start
        positions[start:end] = torch.arange(first, first + end - start)


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, rows, last, starts, lengths, prefill_lengths, *_):
    for at, row, _, end in requests(rows, starts):
        if lengths[at] > prefill_lengths[row]:
            ids[end - 1] = last.view(-1)[row]
    return starts[1 : len(rows) + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last, counts, sampled, taken, rejected, starts, tokens, total):
    for at, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[at, : int(taken[at])].tolist():
            last[row] = tokens[row, int(total[row])] = token
            total[row] += 1
            if counts is not None:
                counts[row, token] += 1
        scheduled = 0 if starts is None else int(starts[at + 1] - starts[at])
        computed[row] += scheduled - int(rejected[at])


@kernel
def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, scales, *_):
    temperature = temperatures[rows.long()].unsqueeze(1)
    scores = logits.float()
    if scales:
        scores = scores / torch.where(temperature > 0, temperature, 1)
    noise = torch.empty_like(scores).exponential_().clamp_min(1e-20).log()
    return (scores - (temperature > 0) * noise).argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, isa, **_):
    used = (slots >= 0).nonzero().squeeze(1)
    blocks, offsets = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = keys[used]
    value_cache[blocks, :, offsets] = values[used]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    starts = query_start_loc.tolist()
    block_size, window = key_cache.shape[2], options["sliding_window"]
    for at, (start, end) in enumerate(itertools.pairwise(starts)):
        if start == end:
            continue
        length = int(seq_lens[at])
        first_query = length - (end - start)
        first = max(0, first_query - window + 1) if window > 0 else 0
        blocks = block_table[at, : -(-length // block_size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, first:length]
            for cache in (key_cache, value_cache)
        )
        behind = torch.arange(first_query, length)[:, None] - torch.arange(first, length)
        mask = (behind >= 0) & (behind < window if window > 0 else True)
        result = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], keys, values, mask, scale=scale, enable_gqa=True
        )
        output[start:end] = result[0].transpose(0, 1).reshape(output[start:end].shape)
