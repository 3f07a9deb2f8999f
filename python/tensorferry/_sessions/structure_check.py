"""Checks a nested `out` against a version before any byte of its tensors moves."""

import math
import threading
from collections.abc import Callable

from .. import _core
from .._common import events
from .._errors import Error, NotFound
from .._tensors.fetch_destination import NestedOut, Out


def start_checked(
    out: Out | None, start: Callable[[_core.StructureGate | None], _core.Transfer]
) -> _core.Transfer:
    """Returns `start(gate)`, a fetch that waits at the gate until `out` has made its plan."""
    if not isinstance(out, NestedOut):
        return start(None)
    gate = _core.StructureGate()
    thread = threading.Thread(target=_check, args=[out, gate], name="tensorferry-out", daemon=True)
    transfer = start(gate)
    try:
        with events.starting_threads():
            thread.start()
    except BaseException:
        transfer.cancel()
        transfer.wait(math.inf)
        raise
    return transfer


def _check(out: NestedOut, gate: _core.StructureGate) -> None:
    try:
        structures = gate.take()
        if structures is not None:
            out.plan(structures)
            gate.accept()
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else repr(error)
        gate.refuse(isinstance(error, NotFound), cause.encode(errors="backslashreplace"))
