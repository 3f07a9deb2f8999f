"""The libraries, and what each can be asked to do."""

import importlib
import importlib.metadata
from dataclasses import dataclass

from ..errors import Unavailable


@dataclass(frozen=True)
class Library:
    distribution: str
    works: tuple[str, ...]
    encrypts: bool = False


LIBRARIES = {
    "tensorferry": Library("tensorferry", ("stream", "pingpong", "scatter"), encrypts=True),
    "gloo": Library("torch", ("stream", "pingpong")),
    "grpc": Library("grpcio", ("stream",), encrypts=True),
    "grpc_unary": Library("grpcio", ("stream",)),
    "nixl": Library("nixl-cu12", ("stream", "scatter")),
    "mooncake": Library("mooncake-transfer-engine-non-cuda", ("stream", "scatter")),
}


def find(library: str) -> Library:
    if library not in LIBRARIES:
        raise ValueError(f"{library!r} is none of {', '.join(LIBRARIES)}")
    return LIBRARIES[library]


def version_of(library: str) -> str:
    """Gloo's is that of the PyTorch that carries it. Raises `Unavailable` if not installed."""
    distribution = find(library).distribution
    try:
        if library == "tensorferry":  # A build tree has no package metadata.
            return str(importlib.import_module(library).__version__)
        return importlib.metadata.version(distribution)
    except ImportError as error:
        raise Unavailable(str(error)) from error
