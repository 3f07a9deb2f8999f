"""Trainers for vLLM's servers: FSDP2 ones in their own processes, and plain ones in the test's."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from random_models import greedy_tokens, make_model, make_prompt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    ModuleSource,
    WeightTransferTrainerFactory,
)
from vllm_servers import Server

from tensorferry.integrations.vllm.weights import TensorferryTrainerInitInfo

# vLLM pads the vocabulary of 1,000 to 1,024.
SIZES = {"tie_word_embeddings": True}
PROMPT = make_prompt(0)  # Four whole blocks of it stay in the prefix cache.

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "tensorferry.integrations.vllm.weights",
        "torch.distributed.fsdp",
        "transformers.models.llama.modeling_llama",
    ]
)


def start_server(folder, *arguments, env=None):
    """The model's files must be in `folder`."""
    return Server(
        folder,
        folder / "server.log",
        '--weight-transfer-config={"backend": "tensorferry"}',
        *arguments,
        env={"VLLM_SERVER_DEV_MODE": "1"} | (env or {}),
    )


def expected(model):
    return greedy_tokens(model, PROMPT)


def served(server):
    return server.tokens(PROMPT, timeout=120)


def is_paused(server):
    return server.call("/is_paused")["is_paused"]


def version_of(server):
    return server.call("/weight_info")["weight_version"]


@contextlib.contextmanager
def engine_for(client, source, rank=0, **settings):
    """`client` may be a server, and `source` a model."""
    engine = WeightTransferTrainerFactory.trainer_init(
        TensorferryTrainerInitInfo(rank=rank, **settings),
        client=HTTPVLLMWeightSyncClient(client.url) if isinstance(client, Server) else client,
        source=ModuleSource(source) if isinstance(source, torch.nn.Module) else source,
    )
    try:
        yield engine
    finally:
        engine.shutdown()


class HookedClient(HTTPVLLMWeightSyncClient):
    """Calls a hook, once, before the route that it is named after."""

    def __init__(self, url, timeout=300, **hooks):
        super().__init__(url, timeout)
        self.hooks = hooks

    def _post(self, path, json=None):
        self.body = json
        self.hooks.pop(path, lambda: None)()
        return super()._post(path, json)


class Failed(Exception):
    """A call raised on these ranks of a trainer."""


class Trainer:
    """Two ranks of FSDP2 over gloo. Its weights are float64, so a float32 server needs a cast."""

    def __init__(self, server, seed, **settings):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self.ranks = [], []
        for rank in range(2):
            ours, theirs = _processes.Pipe()
            arguments = theirs, self._folder.name, rank, server.url, seed, settings
            process = _processes.Process(target=_run_rank, args=arguments)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.ranks.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.send_signal(signal.SIGKILL)
        for process in self.ranks:
            process.join()
        self._folder.cleanup()

    def send_signal(self, number, ranks=(0, 1)):
        for rank in ranks:
            if self.ranks[rank].is_alive():
                os.kill(self.ranks[rank].pid, number)

    def train(self):
        """Takes a step, and returns the whole model as the server should then have it."""
        self._ask("train")
        self.result()
        model = make_model(**SIZES)
        model.load_state_dict(torch.load(Path(self._folder.name) / "weights.pt"))
        return model

    def send(self):
        """Returns what each of the server's ranks received."""
        self._ask("send")
        return self.result()

    def send_until(self, route):
        """Returns what rank 0 is about to post to that route. It then waits for `go_on`."""
        self._ask("send", route)
        kind, body = self._answer(0)
        assert kind == "reached", body
        return body

    def go_on(self):
        self._pipes[0].send(None)

    def result(self):
        kinds, values = zip(self._answer(0), self._answer(1), strict=True)
        assert kinds[0] == kinds[1], values
        if kinds[0] == "failed":
            raise Failed(*values)
        return values[0]

    def _ask(self, *command):
        for pipe in self._pipes:
            pipe.send(command)

    def _answer(self, rank):
        assert self._pipes[rank].poll(400), "the trainer hangs"
        return self._pipes[rank].recv()


def _run_rank(pipe, folder, rank, url, seed, settings):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = make_model(seed=seed, **SIZES).double()
    mesh = init_device_mesh("cpu", (2,))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    client = HookedClient(url)

    def train():
        """It moves 1% of the elements far, and the rest by less than float32 can hold."""
        tokens = torch.randint(model.config.vocab_size, (2, 16))
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        for parameter in model.parameters():
            gradient = parameter.grad.to_local()
            gradient.sign_().mul_(torch.where(torch.rand(gradient.shape) < 0.01, 1, 1e-13))
        optimizer.step()
        whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
        if rank == 0:
            torch.save(whole, f"{folder}/weights.pt")

    def send(route=None):
        client.hooks = {route: lambda: (pipe.send(("reached", client.body)), pipe.recv())}
        with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("it gathers")):
            engine.send_weights()
        return engine.bytes_received

    with engine_for(client, model, rank, **settings) as engine:
        while True:
            name, *arguments = pipe.recv()
            try:
                pipe.send(("done", {"train": train, "send": send}[name](*arguments)))
            except Exception as error:
                pipe.send(("failed", repr(error)))
