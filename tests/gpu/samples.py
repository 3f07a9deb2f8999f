"""Random tensors, which a seed makes the same in every process."""

import math

import numpy as np
import torch

MIB = 1 << 20


def random_bits(shape, seed, dtype=torch.uint8, device="cpu"):
    """It runs no kernel, and its bytes are in place for every stream when it returns."""
    shape = (shape,) if isinstance(shape, int) else shape
    size = math.prod(shape) * dtype.itemsize
    words = np.random.default_rng(seed).integers(0, 1 << 64, size // 8 + 1, np.uint64)
    raw = words.view(np.uint8)[:size]
    if dtype == torch.bool:
        raw &= 1
    return torch.from_numpy(raw).to(device).view(dtype).view(shape)


def on_gpu(shape, seed, dtype=torch.uint8):
    return random_bits(shape, seed, dtype, "cuda")


def weights(seed, device="cpu", dtype=torch.float32):
    """Three tensors of 512 rows: contiguous, transposed, and in runs of 4 KiB if float32."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    return {
        "contiguous": normal(512, 3000),
        "transposed": normal(1500, 512).T,
        "sliced": normal(512, 1536)[:, 256:1280],
    }


def cast(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}
