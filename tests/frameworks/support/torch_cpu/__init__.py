"""A vLLM plug-in that runs PyPI's wheel, which has no CPU kernels, on the CPU.

It replaces only kernels. The scheduler, block manager, connectors, loader and server stay vLLM's.
vLLM finds it by the entry points in torch_cpu-0.dist-info.
"""

import importlib


def choose_platform():
    return "torch_cpu.platform.TorchCpuPlatform"


def replace_kernels():
    for module in "kernels", "state_kernels":
        importlib.import_module(f"torch_cpu.{module}")
