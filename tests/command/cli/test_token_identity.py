"""With only a token, the control plane is private and its servers prove who they are."""

import base64
import contextlib
import hashlib
import json
import os
import resource
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from conftest import LONG_WAIT, Cluster, eventually, finish

TOKEN = "hunter2-hunter2"
ENV = {"TENSORFERRY_TOKEN": TOKEN}


def openssl(line, *more, **options):
    command = ["openssl", *line.split(), *more]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def authority_key(token):
    """As docs/formats.md describes it, in PEM."""
    salt = b"tensorferry-token-authority-1"
    derived = hashlib.scrypt(token.encode(), salt=salt, n=32768, r=8, p=1, maxmem=1 << 26, dklen=32)
    scalar = bytes([derived[0] & 0x7F]) + derived[1:]
    der = bytes.fromhex("30310201010420") + scalar + bytes.fromhex("a00a06082a8648ce3d030107")
    return openssl("ec -inform DER", input=der)


# Only the second one's scrypt has the top bit set.
@pytest.mark.parametrize("token", ["token-4", "clé 0"])
def test_authority_follows_the_documented_derivation(commands, tmp_path, token):
    (tmp_path / "token").write_text(f" {token}\n")
    printed = commands.run("authority", "--token-file", tmp_path / "token").stdout.encode()
    public_key = openssl("pkey -pubout", input=authority_key(token))
    assert openssl("x509 -noout -pubkey", input=printed) == public_key
    fields = openssl("x509 -noout -subject -serial -dates -nameopt RFC2253", input=printed)
    assert fields.decode().splitlines() == [
        "subject=CN=Tensorferry token authority 1",
        "serial=01",
        "notBefore=Jan  1 00:00:00 1970 GMT",
        "notAfter=Dec 31 23:59:59 9999 GMT",
    ]


def test_authority_needs_a_token(commands):
    result = commands.run("authority")
    assert (result.returncode, result.stdout, "no token" in result.stderr) == (1, "", True)


def test_too_little_memory_for_scrypt_is_named(commands, tmp_path):
    os.mkfifo(tmp_path / "token")
    process = commands.start("authority", "--json", "--token-file", tmp_path / "token")
    with (tmp_path / "token").open("w") as pipe:  # It opens once the command has started.
        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[0])
        room = pages * resource.getpagesize() + (16 << 20)
        resource.prlimit(process.pid, resource.RLIMIT_AS, (room, room))
        pipe.write(TOKEN)
    failure = json.loads(finish(process).stdout)
    assert failure["code"] == "RESOURCE_EXHAUSTED"
    assert "cannot derive the TLS identity" in failure["error"]


def test_grpcio_calls_with_the_authority(commands):
    cluster = Cluster(commands, env=ENV)
    assert cluster.start("worker", "w/0", env=ENV).stdout.readline() == "ready\n"
    printed = json.loads(commands.run("authority", "--json", env=ENV).stdout)
    credentials = grpc.ssl_channel_credentials(printed["certificate"].encode())
    options = (
        ("grpc.ssl_target_name_override", printed["server_name"]),
        ("grpc.enable_http_proxy", 0),
    )
    with grpc.secure_channel(cluster.address, credentials, options) as channel:
        call = channel.unary_unary("/tensorferry.v1.MasterService/ListDevices")
        metadata = [("ferry-token-bin", TOKEN.encode())]
        assert b"/job:w/" in call(b"", metadata=metadata, timeout=LONG_WAIT)
        with pytest.raises(grpc.RpcError, match="needs a token"):
            call(b"", timeout=LONG_WAIT)


def test_tcp_probes_leave_nothing_in_the_log(commands):
    cluster = Cluster(commands, env=ENV)
    socket.create_connection(cluster.address.split(":"), LONG_WAIT).close()
    assert commands.run("status", "--master", cluster.address, env=ENV).returncode == 0
    cluster.master.terminate()
    assert finish(cluster.master).stderr == ""


@contextlib.contextmanager
def relay(streams, target):
    """Yields its address, and adds to `streams` what passes each way in each connection."""

    def copy(source, sink):
        streams.append(passed := bytearray())
        with contextlib.suppress(OSError):
            while block := source.recv(1 << 16):
                passed += block
                sink.sendall(block)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def serve(caller, *_):
        with socket.create_connection(target) as server:
            answers = threading.Thread(target=copy, args=(server, caller), daemon=True)
            answers.start()
            copy(caller, server)
            answers.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), serve) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield "{}:{}".format(*listener.server_address)
        finally:
            listener.shutdown()


@contextlib.contextmanager
def worker_behind_relay(commands, streams):
    """Yields a worker's flags."""
    bound = commands.reserve_address()
    with relay(streams, bound.split(":")) as address:
        yield f"--bind={bound}", f"--advertise={address}"


@pytest.mark.parametrize("env", [ENV, {}], ids=["token", "none"])
def test_capture_shows_names_only_without_a_token(commands, tmp_path, env):
    cluster = Cluster(commands, env=env)
    np.save(tmp_path / "in.npy", np.arange(4))
    of_master, of_workers = [], []
    # Either worker may dial the link, so both are behind relays.
    with (
        relay(of_master, cluster.address.split(":")) as cluster.address,
        worker_behind_relay(commands, of_workers) as receiver_flags,
        worker_behind_relay(commands, of_workers) as sender_flags,
    ):

        def status_has_called_the_receiver():
            commands.run("status", "--master", cluster.address, env=env)
            return b"".join(of_workers)

        flags = tmp_path / "out.npy", "--from=secret_sender/0", "--session=secret_session"
        receiver = cluster.start("recv", "secret_receiver/0", *flags, *receiver_flags, env=env)
        eventually(status_has_called_the_receiver)
        flags = tmp_path / "in.npy", "--to=secret_receiver/0", "--session=secret_session"
        sender = cluster.start("send", "secret_sender/0", *flags, *sender_flags, env=env)
        assert [finish(end).returncode for end in (sender, receiver)] == [0, 0]

    names = [b"secret_sender", b"secret_receiver", b"secret_session"]
    secrets = [*names, TOKEN.encode(), base64.b64encode(TOKEN.encode()), b"ferry-token-bin"]
    capture = b"".join(of_master + of_workers)
    assert [each for each in secrets if each in capture] == ([] if env else names)
    assert (b"secret_" in b"".join(of_workers)) == (not env)
    # HTTP/2 may compress a header, so a search alone could miss the token.
    tls_handshake = b"\x16\x03"
    streams = [stream for stream in of_master + of_workers if stream]
    assert {stream.startswith(tls_handshake) for stream in streams} == {bool(env)}


def credentials_signed_by(token, folder):
    """For a server, with the names that Tensorferry's own have."""
    (folder / "ca.key").write_bytes(authority_key(token))
    subject = "/CN=Tensorferry token authority 1"
    openssl("req -x509 -key ca.key -out ca.crt -subj", subject, cwd=folder)
    certificate = openssl(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout own.key "
        "-subj /CN=tensorferry -addext subjectAltName=DNS:tensorferry -CA ca.crt -CAkey ca.key",
        cwd=folder,
    )
    return grpc.ssl_server_credentials([((folder / "own.key").read_bytes(), certificate)])


@pytest.mark.parametrize(
    ("known", "cause"),
    [(None, "it has no token"), ("a guess", "the token is wrong"), (TOKEN, "not a Tensorferry")],
)
def test_only_a_server_that_has_the_token_receives_it(commands, tmp_path, known, cause):
    received = []

    class Recorder(grpc.GenericRpcHandler):
        def service(self, handler_call_details):
            received.append(dict(handler_call_details.invocation_metadata).get("ferry-token-bin"))

    server = grpc.server(ThreadPoolExecutor(1), [Recorder()])
    if known is None:
        port = server.add_insecure_port("127.0.0.1:0")
    else:
        port = server.add_secure_port("127.0.0.1:0", credentials_signed_by(known, tmp_path))
    server.start()
    try:
        for words in ["status"], ["worker", "--name=w/0"]:
            result = commands.run(*words, f"--master=127.0.0.1:{port}", env=ENV)
            assert (result.returncode, cause in result.stderr) == (1, True), result
    finally:
        server.stop(None).wait()
    assert set(received) == ({TOKEN.encode()} if known == TOKEN else set())
