"""Trainers and servers that are killed, frozen and restarted while requests keep coming."""

import contextlib
import signal
import threading

import pytest
import torch
from random_models import make_model, make_prompt, save_model
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient
from vllm_servers import Refused
from waiting import eventually
from weight_trainers import (
    SIZES,
    Failed,
    HookedClient,
    Trainer,
    engine_for,
    expected,
    is_paused,
    served,
    start_server,
    version_of,
)

import tensorferry as ferry

full = pytest.mark.full
LOAD = make_prompt(1)


def next_token(model):
    return int(model(torch.tensor([LOAD])).logits[0, -1].argmax())


@contextlib.contextmanager
def load_on(server):
    """Gives the answers to requests for one token, each of which must be of one whole version."""
    answers, stop = [], threading.Event()

    def ask():
        while not stop.wait(0.05):
            with contextlib.suppress(Refused, OSError):
                answers.extend(server.tokens(LOAD, 1))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    try:
        eventually(lambda: answers)
        yield answers
    finally:
        stop.set()
    thread.join(120)
    assert not thread.is_alive(), "a request hangs"


def send_model(server, seed):
    model = make_model(seed=seed, **SIZES)
    with engine_for(server, model) as engine:
        engine.send_weights()
    assert served(server) == expected(model)
    return model


def refuses(server):
    """A request that was already waiting is aborted, without a token."""
    try:
        assert not served(server)
    except Refused as error:
        return "paused" in str(error)
    return False


def eventually_sent(send):
    """The first attempt after a freeze may find that the master has ended its session."""

    def sent():
        with contextlib.suppress(Failed, ferry.Error):
            return send()

    return eventually(sent)


@pytest.mark.parametrize(
    ("route", "is_written"),
    [
        pytest.param("start_weight_update", False, marks=full),
        pytest.param("update_weights", False, marks=full),
        ("finish_weight_update", True),
    ],
)
def test_a_trainer_is_killed_in_the_pause(server, route, is_written):
    with Trainer(server, seed=20) as trainer:
        old = trainer.train()
        trainer.send()
        new = trainer.train()
        assert expected(old) != expected(new)
        with load_on(server) as answers:
            trainer.send_until(route)
            assert is_paused(server)
            trainer.send_signal(signal.SIGKILL)
            assert served(server) == expected(new if is_written else old)
            assert version_of(server) == ("2" if is_written else "1")

            restarted = send_model(server, seed=21)
    assert set(answers) <= set(map(next_token, [old, new, restarted]))


@full
@pytest.mark.parametrize("route", ["init_weight_transfer_engine", "update_weights"])
def test_a_trainer_freezes_and_goes_on(server, route):
    with Trainer(server, seed=22) as trainer:
        old = trainer.train()
        trainer.send()
        new = trainer.train()
        assert expected(old) != expected(new)
        with load_on(server) as answers:
            trainer.send_until(route)
            trainer.send_signal(signal.SIGSTOP)
            assert served(server) == expected(old)
            if route == "update_weights":  # As if the trainer had frozen just before its pause.
                server.call("/pause?mode=keep", {})

            trainer.send_signal(signal.SIGCONT)
            trainer.go_on()
            if route == "update_weights":
                with pytest.raises(Failed, match="/update_weights"):
                    trainer.result()
                assert served(server) == expected(old)
            else:
                trainer.result()
            eventually_sent(trainer.send)
            assert served(server) == expected(new)
    assert set(answers) <= {next_token(old), next_token(new)}


@full
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_trainer_is_lost_before_a_fetch_in_the_pause(server, number):
    old = send_model(server, seed=23)
    with Trainer(server, seed=24, staging_limit=0) as trainer:
        body = trainer.send_until("update_weights")
        trainer.send_signal(number)
        with pytest.raises(Refused):  # As if the trainer's last call had been on its way.
            server.call("/update_weights", body, timeout=120)
        assert served(server) == expected(old)


@full
@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGKILL, [0, 1]), (signal.SIGSTOP, [0, 1]), (signal.SIGSTOP, [1])]
)
def test_a_fetch_in_the_pause_fails_part_way(server, tmp_path, number, ranks):
    flag = tmp_path / "stalled"
    with Trainer(server, seed=25, staging_limit=0) as trainer, load_on(server):
        trainer.send_until("update_weights")
        server.call("/collective_rpc", {"method": "stall_next_fetch", "args": [str(flag)]})
        trainer.go_on()
        eventually(flag.exists)
        trainer.send_signal(number, ranks)
        flag.unlink()
        eventually(lambda: refuses(server))
        send_model(server, seed=30)


def test_a_server_is_ready_after_an_update_that_wrote_nothing(server):
    old = send_model(server, seed=31)
    client = HTTPVLLMWeightSyncClient(server.url)
    update = client.update_weights
    client.update_weights = lambda info: update(info | {"version": -1})
    with (
        engine_for(client, make_model(seed=32, **SIZES)) as engine,
        pytest.raises(ferry.Error, match="not receiving that update"),
    ):
        engine.send_weights()
    assert served(server) == expected(old)
    answer = server.call("/collective_rpc", {"method": "has_incomplete_weight_update"})
    assert list(map(str, answer["results"])) == ["False", "False"]


@full
def test_a_server_freezes_and_goes_on(server):
    old, new = make_model(seed=26, **SIZES), make_model(seed=27, **SIZES)
    model, client = make_model(seed=26, **SIZES), HookedClient(server.url)
    with engine_for(client, model) as engine:
        engine.send_weights()
        model.load_state_dict(new.state_dict())
        with load_on(server) as answers:
            with contextlib.ExitStack() as frozen:

                def freeze():
                    frozen.enter_context(server.frozen())
                    client.timeout = 7

                client.hooks["update_weights"] = freeze
                with pytest.raises(ferry.Unavailable, match="does not answer"):
                    engine.send_weights()
            client.timeout = 300
            assert served(server) in (expected(old), expected(new))
            eventually_sent(lambda: engine.send_weights() or True)
            assert served(server) == expected(new)
    assert set(answers) <= {next_token(old), next_token(new)}


@full
def test_one_of_two_servers_is_killed_and_restarts(server, tmp_path):
    first = save_model(tmp_path, **SIZES)
    model = make_model(seed=28, **SIZES)
    with start_server(tmp_path, "--pipeline-parallel-size=2") as other:
        other.wait_ready()
        clients = [HTTPVLLMWeightSyncClient(server.url), HTTPVLLMWeightSyncClient(other.url)]
        with engine_for(clients, model) as engine:
            engine.send_weights()
            assert len(engine.bytes_received) == 4
            assert served(server) == served(other) == expected(model) != expected(first)

            old = expected(model)
            model.load_state_dict(make_model(seed=29, **SIZES).state_dict())
            with load_on(server):
                engine.prefetch_weights()
                other.kill()
                with pytest.raises(ferry.Unavailable, match=str(other.port)):
                    engine.send_weights()
                assert served(server) == old

                other.start()
                assert served(other.wait_ready()) == expected(first)
                engine.send_weights()
            assert served(server) == served(other) == expected(model) != old
            assert version_of(server) == version_of(other) == "3"
