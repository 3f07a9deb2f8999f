"""A transport that evaluates each line of its input, and prints the result."""

import sys
from datetime import timedelta

import torch

from tensorferry.integrations.torchft import TensorferryTransport

LONG = timedelta(seconds=600)
transport = TensorferryTransport()


def offer(step, elements):
    transport.send_checkpoint([1], step, {"w": torch.arange(elements)}, LONG)
    return transport.metadata()


def heal(metadata, step):
    return int(transport.recv_checkpoint(0, metadata, step, LONG)["w"].sum())


print("ready", flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
