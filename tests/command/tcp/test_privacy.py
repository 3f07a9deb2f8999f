"""What a capture of both planes shows."""

import subprocess
import sys

import pytest
from certificates import make_certificates
from conftest import finish
from machines import needs_package
from network import Network, needs_namespaces
from remote import TOKEN, start_pair

pytestmark = [needs_namespaces, needs_package]

MASTER = "10.89.0.1:7420"
SECRETS = {
    "token": TOKEN,
    "worker": "worker-b",
    "session": "session-name",
    "key": "key-name",
    "tensor's name": "tensor-name",
    "metadata": "some-metadata",
    "small tensor": "small-bytes.",
    "mid-sized tensor": "medium-bytes",
    "large tensor": "large-bytes.",
}
# Prints the texts that pass on rail0, once the last packet has come.
CAPTURE = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 256 << 20)  # SO_RCVBUFFORCE, so that none is dropped.
tap.bind(("rail0", 0))
print(flush=True)
seen = set()
while b"the-last-packet" not in (packet := tap.recv(1 << 20)):
    seen |= {text for text in sys.argv[1:] if text.encode() in packet}
print(*seen)
"""


def capture(commands, a_options=None, b_options=None, **env):
    """Which secrets were seen, and whether the path and `status` call the link encrypted."""
    with Network(2) as network:
        line = [*network.on(1)["prefix"], sys.executable, "-c", CAPTURE, *SECRETS.values()]
        tap = subprocess.Popen(line, stdout=subprocess.PIPE, text=True)
        commands.processes.append(tap)
        tap.stdout.readline()
        a, b = start_pair(commands, network, MASTER, a_options, b_options, **env)
        for sender, receiver in (a, b), (b, a):
            for text, count in (
                ("small-bytes.", 9),
                ("medium-bytes", 9000),
                ("large-bytes.", 200_000),
            ):
                value = f"{{'tensor-name': np.frombuffer(b'{text}' * {count}, np.uint8)}}"
                sender.begin(
                    f"session.send('key-name', {value}, to={receiver.name!r}, meta='some-metadata')"
                )
                received = f"session.recv('key-name', {sender.name!r})['tensor-name'].tobytes()"
                assert receiver(f"{received} == b'{text}' * {count}") is True
                assert sender.result() is None
        encrypted = a.path_to(b)["encrypted"]
        assert b.path_to(a)["encrypted"] == encrypted
        status = commands.run(
            "status", "--master", MASTER, env={"TENSORFERRY_TOKEN": TOKEN} | env, **network.on(1)
        )
        assert (
            status.stdout.count("tcp on rail0, " + ("encrypted" if encrypted else "in clear")) == 2
        )
        b("socket.socket(type=socket.SOCK_DGRAM).sendto(b'the-last-packet', ('10.89.0.1', 9))")
        seen = finish(tap).stdout.split()
        return {name for name, text in SECRETS.items() if text in seen}, encrypted


def test_without_credentials_all_is_in_clear(commands):
    seen = capture(commands, TENSORFERRY_TOKEN="", TENSORFERRY_INSECURE="1")
    assert seen == (set(SECRETS) - {"token"}, False)


def test_a_token_hides_everything(commands):
    assert capture(commands) == (set(), True)


def test_tls_hides_everything(commands, tmp_path):
    pem = make_certificates(tmp_path)
    tls = {"CA": pem / "ca.crt", "CERT": pem / "named.crt", "KEY": pem / "named.key"}
    tls |= {"SERVER_NAME": "ferry", "MUTUAL": 1}
    env = {f"TENSORFERRY_TLS_{name}": str(value) for name, value in tls.items()}
    assert capture(commands, TENSORFERRY_TOKEN="", **env) == (set(), True)


def test_encrypt_off_shows_only_tensors_bytes(commands):
    seen = capture(commands, {"encrypt": False}, {"encrypt": False})
    assert seen == ({"mid-sized tensor", "large tensor"}, False)


@pytest.mark.parametrize("options", [({"encrypt": False}, {}), ({}, {"encrypt": False})])
def test_one_end_alone_cannot_turn_encryption_off(commands, options):
    assert capture(commands, *options) == (set(), True)
