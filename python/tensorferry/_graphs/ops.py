"""Python functions as ops: a graph's kernels, and a job's sources and sinks."""

import contextlib
import functools
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from .. import _core
from .._common import events
from .._common.arguments import Function, strings, text
from .._errors import Error, InvalidArgument
from .._jobs.datasets import task_of
from .._jobs.elements import element_value, view_element
from .._tensors.results import to_graph_value
from .._tensors.views import DTYPES, Viewer, as_tensor

Types = int | str | Sequence[str]

_MAX_IDLE_THREADS = 8


class Op:
    """A function that a worker offers, from `op`, `source` or `sink`. Calling it calls that."""

    def __init__(
        self,
        function: Function,
        name: str,
        inputs: list[str],
        outputs: list[str],
        devices: list[str],
        kind: str = "kernel",
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = name
        self.inputs = inputs
        self.outputs = outputs
        self.devices = devices
        self.kind = kind

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, it has taken the name by which pickle would find the function.
        known_as: str = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), known_as, None) is self:
            return known_as
        return Op, (self.function, self.name, self.inputs, self.outputs, self.devices, self.kind)

    def __repr__(self) -> str:
        return f"<tensorferry.Op {self.name}({', '.join(self.inputs)})>"


def _parameters(function: Function) -> list[inspect.Parameter] | None:
    # A PyTorch module's own signature takes anything. Its `forward` has the real one.
    with contextlib.suppress(ValueError):
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    return None


def _inputs_of(function: Function) -> list[str]:
    parameters = _parameters(function)
    if parameters is None:
        return ["any..."]
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    required = ["any" for each in positional if each.default is each.empty]
    takes_more = len(required) < len(positional) or any(
        each.kind is each.VAR_POSITIONAL for each in parameters
    )
    return required + ["any..."] * takes_more


def _types(types: Types) -> list[str]:
    return (
        ["any"] * types if isinstance(types, int) else [text(t, "a type") for t in strings(types)]
    )


def _name_of(function: Function, name: str | None, maker: str) -> str:
    if not callable(function):
        raise TypeError(f"an op must be a function, not {function!r}")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("an op runs on a thread of its own, and cannot be async")
    known_as = name or getattr(function, "__name__", "<lambda>")
    if known_as == "<lambda>":
        raise InvalidArgument(f"{function!r} has no name; use tensorferry.{maker}(it, name=...)")
    return text(known_as, "name")


def source(function: Function, *, name: str | None = None) -> Op:
    """Makes a function a job's source, for `Worker(ops=)`. It is a decorator too.

    The function gets a `Task`, and the dataset's args as keywords. It yields the task's elements,
    or returns a list or iterator of them: each anything that `send` takes. In a flat dict or tuple,
    numbers and lists of them become tensors. It may reuse their memory once it is resumed.
    """
    return Op(function, _name_of(function, name, "source"), [], [], ["cpu"], "source")


def sink(function: Function, *, name: str | None = None) -> Op:
    """Makes a function a batch job's sink, for `Worker(ops=)`. It is a decorator too.

    The function gets an iterator over one task's elements, a path, and its args as keywords. It
    takes every element, and writes that path whole or not at all. The path becomes a task of the
    new dataset.
    """
    return Op(function, _name_of(function, name, "sink"), [], [], ["cpu"], "sink")


@overload
def op(
    function: Function,
    *,
    name: str | None = None,
    inputs: Types | None = None,
    outputs: Types = 1,
    devices: str | Iterable[str] = "cpu",
) -> Op: ...
@overload
def op(
    *,
    name: str | None = None,
    inputs: Types | None = None,
    outputs: Types = 1,
    devices: str | Iterable[str] = "cpu",
) -> Callable[[Function], Op]: ...
def op(
    function: Function | None = None,
    *,
    name: str | None = None,
    inputs: Types | None = None,
    outputs: Types = 1,
    devices: str | Iterable[str] = "cpu",
) -> Op | Callable[[Function], Op]:
    """Makes a function an op, for `Worker(ops=)`. It is a decorator too. A generator is a `source`.

    The function gets a node's inputs, which it may change or keep, and its attrs as keywords, whose
    parameters must follow a `*` or have defaults. It returns a tensor, or a tuple if there are
    several outputs; these are copied.

    Args:
        name: By default, the function's.
        inputs, outputs: How many, or the type of each: a dtype such as "float32", "any", a
            variable such as "T", or "dtype" for the node's attr of that name. With "..." after it,
            the last input stands for any number. By default, the inputs are the function's.
        devices: "cpu", "gpu", or both.
    """
    kinds = [{"cuda": "gpu"}.get(kind.lower(), kind.lower()) for kind in strings(devices)]
    if not kinds or not set(kinds) <= {"cpu", "gpu"}:
        raise InvalidArgument(f"devices must be 'cpu', 'gpu' or both, not {devices!r}")

    def make(function: Function) -> Op:
        known_as = _name_of(function, name, "op")
        if inspect.isgeneratorfunction(function):
            return source(function, name=known_as)
        taken = _inputs_of(function) if inputs is None else _types(inputs)
        return Op(function, known_as, taken, _types(outputs), kinds)

    return make if function is None else make(function)


_running = threading.local()


def step_cancelled() -> bool:
    """Within an op: whether its step or task has been aborted, so that nobody wants the rest."""
    call: _core.OpCall | None = getattr(_running, "call", None)
    return call is not None and call.cancelled()


class OpThreads:
    """Runs one worker's ops. There is always one more thread than calls, since ops may block."""

    def __init__(self, ops: Iterable[Op | Function]) -> None:
        self._ops = [each if isinstance(each, Op) else op(each) for each in ops]
        self.queue = _core.OpQueue()
        for each in self._ops:
            on_host, on_gpu = "cpu" in each.devices, "gpu" in each.devices
            self.queue.add(each.name, each.kind, each.inputs, each.outputs, on_host, on_gpu)
        self._lock = threading.Lock()
        self._idle = 0

    def start(self) -> None:
        with self._lock:
            if self._idle > 0 or not self._ops:
                return
            threading.Thread(target=self._serve, name="tensorferry-op", daemon=True).start()
            self._idle += 1

    def _serve(self) -> None:
        while call := self.queue.take():
            with self._lock:
                self._idle -= 1
            with contextlib.suppress(RuntimeError):  # No more threads: calls then take turns.
                self.start()
            failure = self._try(call)
            with self._lock:
                stays = self._idle < _MAX_IDLE_THREADS
                self._idle += stays
            if failure:
                call.fail(*failure)
            else:
                call.succeed()
            if not stays:
                return

    def _try(self, call: _core.OpCall) -> tuple[str, bytes] | None:
        op = self._ops[call.op]
        what = f"the {op.kind} {op.name!r}"
        _running.call = call
        try:
            if op.kind == "kernel":
                node, attrs, inputs, gpu = call.open_kernel()
                what = f"the node {node!r}"
                with _on_gpu(gpu):
                    _run_kernel(call, op, inputs, attrs)
            else:
                (_run_source if op.kind == "source" else _run_sink)(call, op)
        except BaseException as error:  # Even SystemExit must end only the step or task.
            if not call.cancelled():
                events.logger.warning("%s failed", what, exc_info=True)
            summary = "".join(traceback.format_exception_only(error)).strip()
            code = error.code if isinstance(error, Error) else "UNKNOWN"
            return code, summary.encode(errors="backslashreplace")
        return None


def _on_gpu(gpu: int) -> Any:
    torch = sys.modules.get("torch")
    usable = gpu >= 0 and torch and torch.cuda.is_available()
    return torch.cuda.device(gpu) if torch and usable else contextlib.nullcontext()


def _run_kernel(
    call: _core.OpCall, op: Op, inputs: list[_core.Tensor], attrs: dict[str, Any]
) -> None:
    if call.cancelled():
        return
    result = op.function(*map(to_graph_value, inputs), **attrs)
    if not op.outputs:
        return
    several = isinstance(result, tuple) or (isinstance(result, list) and len(op.outputs) > 1)
    values = result if several else [] if result is None else [result]
    if len(values) != len(op.outputs):
        raise InvalidArgument(
            f"it returned {len(values)} values, but was declared with outputs={len(op.outputs)}"
        )
    for index, (value, kind) in enumerate(zip(values, op.outputs, strict=True)):
        with Viewer(None, writes=False, blocks=True) as viewer:
            view = viewer.view(as_tensor(value, kind if kind in DTYPES else None))
            call.set_output(index, view, viewer.stream)


def _run_source(call: _core.OpCall, op: Op) -> None:
    row, index, epoch, args, _ = call.open_task()
    values = op.function(task_of(row, index, epoch), **args)
    is_element = isinstance(values, Mapping | tuple | str) or hasattr(values, "shape")
    if is_element or not isinstance(values, Iterable):
        raise TypeError(f"a source must yield its elements, not return {type(values).__name__}")
    with contextlib.closing(values) if inspect.isgenerator(values) else contextlib.nullcontext():
        for value in values:
            with Viewer(None, writes=False, blocks=True) as viewer:
                views, structure = view_element(value, viewer)
                call.emit(views, structure, viewer.stream)


def _run_sink(call: _core.OpCall, op: Op) -> None:
    def values() -> Iterator[Any]:
        while row := call.next_element():
            yield element_value(row[0], to_graph_value)

    *_, args, path = call.open_task()
    op.function(values(), os.fsdecode(path), **args)
