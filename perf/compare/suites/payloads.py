"""Nested values, beside Gloo's pickled ones."""

from ..target import Baseline, Target
from .python import program


def targets() -> list[Target]:
    run = program("nested")
    gloo = Baseline("Gloo's send_object_list", run.figure("gloo"), 5)
    name = "Lists of 10,000 PyTorch tensors of 256 B"
    return [Target(name, "a second", run.figure("session"), [gloo])]
