"""The kernels of MLA and Mamba 2, in plain PyTorch and without speculative decoding."""

import itertools

import torch
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter

from .kernels import kernel


@kernel
def mla_decode_kvcache_cpu(out, query, cache, scale, block_tables, lengths):
    for at, length in enumerate(lengths.tolist()):
        blocks = block_tables[at, : -(-length // cache.shape[-2])].long()
        latents = cache[blocks].flatten(0, -2)[:length]
        out[at] = (scale * query[at] @ latents.T).softmax(-1) @ latents[:, : out.shape[-1]]


@kernel
def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, starts, null_slot):
    out = x.clone()
    for at, slot in enumerate(slots.flatten().tolist()):
        if slot != null_slot:
            window = torch.cat([states[slot], x[at, :, None]], -1)
            states[slot] = window[:, 1:]
            out[at] = (window * weight).sum(-1) + (0 if bias is None else bias)
    return torch.nn.functional.silu(out) if activation else out


def advance(state, x, dt, decay, write, read, skip):
    """One token. `state` is [heads, dim, size]; `write` and `read` are [groups, size]."""
    write, read = (
        each.repeat_interleave(len(x) // len(each), 0)[:, None] for each in (write, read)
    )
    state.mul_((dt[..., None] * decay).exp()).add_((dt * x)[..., None] * write)
    return (state * read).sum(-1) + skip * x


@kernel
def selective_state_update_cpu(
    states, x, dt, decay, write, read, skip, gate, bias, softplus, slots, targets, null, out, *_
):
    assert gate is None
    dt = torch.nn.functional.softplus(dt + bias) if softplus else dt + bias
    targets = slots if targets is None else targets
    for at, (slot, target) in enumerate(zip(slots.flatten(), targets.flatten(), strict=True)):
        if slot != null:
            state = states[slot].clone()
            out[at] = advance(state, x[at], dt[at], decay, write[at], read[at], skip)
            states[target] = state


@kernel
def mamba_chunk_scan_fwd_cpu(
    out, states, x, dt, decay, write, read, skip, gate, starts, chunk_states, chunk_starts
):
    assert gate is None
    chunk_ends = [] if chunk_states is None else chunk_starts[1:].tolist()
    decay, skip = decay[:, None, None], skip[:, None]
    for state, (start, end) in zip(states, itertools.pairwise(starts.tolist()), strict=True):
        for at in range(start, end):
            out[at] = advance(state, x[at], dt[at, :, None], decay, write[at], read[at], skip)
            if at + 1 in chunk_ends:
                chunk_states[chunk_ends.index(at + 1)] = state


def export(exporter, checkpoint, *, raw_qkv, conv_state, cu_seqlens, **recurrent):
    """Stores states from within a prompt, for the prefix cache."""
    length = exporter.state_len or conv_state.shape[-1]
    for at, slot in enumerate(checkpoint.state_indices.tolist()):
        if slot and (offset := int(checkpoint.checkpoint_offsets[at])):
            end, row = int(cu_seqlens[at]) + offset, recurrent["recurrent_rows"][at]
            conv_state[slot, :, :length] = raw_qkv[end - length : end].T
            recurrent["recurrent_state"][slot] = recurrent["recurrent_checkpoint"][row]


MambaPrefillCheckpointExporter.export = export
