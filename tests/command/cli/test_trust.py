"""Tokens and TLS."""

import json

import numpy as np
import pytest
from certificates import make_certificates, tls
from conftest import Cluster, eventually, finish

SECRET = "hunter2-hunter2"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("pem"))


def refusal(cluster, *flags, **options):
    """One that only timed out does not count."""
    result = cluster.commands.run("status", "--master", cluster.address, *flags, **options)
    assert result.returncode == 1, result
    assert "in time" not in result.stderr
    return result.stderr


def copy_a_file(cluster, tmp_path, *flags):
    np.save(tmp_path / "in.npy", np.arange(1 << 16))
    cluster.copy(tmp_path / "in.npy", tmp_path / "out.npy", *flags)
    assert (tmp_path / "out.npy").read_bytes() == (tmp_path / "in.npy").read_bytes()


def test_token_is_needed_and_never_shown(commands, tmp_path):
    env = {"TENSORFERRY_TOKEN": SECRET, "TENSORFERRY_LOG_LEVEL": "debug"}
    cluster = Cluster(commands, env=env)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    copy_a_file(cluster, tmp_path, "--token-file", tmp_path / "token")
    assert "needs a token" in refusal(cluster)
    wrong = {"TENSORFERRY_TOKEN": SECRET + "3"}
    outputs = [refusal(cluster, env=wrong), refusal(cluster, "--token-file", SECRET)]
    assert "the token is wrong" in outputs[0]
    by_flag = ["status", "--master", cluster.address, "--token-file", tmp_path / "token"]
    assert commands.run(*by_flag, env=wrong).returncode == 0
    for flag in ["--token", SECRET], [f"--token={SECRET}"]:
        on_the_line = commands.run("doctor", *flag)
        assert (on_the_line.returncode, "--token-file" in on_the_line.stderr) == (2, True)
        outputs.append(on_the_line.stderr)
    outputs.append(refusal(cluster, "--token-file", f"/{SECRET}"))
    assert commands.run("master", "--token-file", "", env=env).returncode == 2
    assert "not both" in refusal(cluster, env=env | {"TENSORFERRY_TOKEN_FILE": "token"})
    cluster.master.terminate()
    outputs += [finish(cluster.master).stderr, commands.run("master", "--help", env=env).stdout]
    assert SECRET not in "".join(outputs)


@pytest.mark.parametrize(("contents", "cause"), [(None, "No such file"), (" \n", "is empty")])
def test_bad_token_file_does_not_leave_the_master_open(commands, tmp_path, contents, cause):
    if contents is not None:
        (tmp_path / "token").write_text(contents)
    result = commands.run("master", "--listen=127.0.0.1:0", "--token-file", tmp_path / "token")
    assert (result.returncode, cause in result.stderr) == (1, True), result
    assert str(tmp_path) in result.stderr


def test_tls(commands, pem, tmp_path):
    cluster = Cluster(commands, "127.0.0.1:0", *tls(pem, "node"))
    copy_a_file(cluster, tmp_path, *tls(pem, "node"))
    assert commands.run("status", "--master", cluster.address, *tls(pem)).returncode == 0
    assert "it uses TLS" in refusal(cluster)
    assert "certificate is not accepted" in refusal(cluster, *tls(pem, ca="other-ca"))
    assert 'not for "ferry"' in refusal(cluster, *tls(pem), "--tls-server-name=ferry")
    assert "does not use TLS" in refusal(Cluster(commands), *tls(pem))


def test_token_and_tls_settings_that_differ_are_named(commands, pem):
    env = {"TENSORFERRY_TOKEN": SECRET}
    assert "it has no token" in refusal(Cluster(commands), env=env)
    only_token = Cluster(commands, env=env)
    for own in env, {}:
        assert "a token and no TLS settings" in refusal(only_token, *tls(pem), env=own)

    both = Cluster(commands, "127.0.0.1:0", *tls(pem, "node"), env=env)
    assert commands.run("status", "--master", both.address, *tls(pem), env=env).returncode == 0
    assert "a TLS certificate of its own" in refusal(both, env=env)
    assert "needs a token" in refusal(both, *tls(pem))
    assert "the token is wrong" in refusal(both, *tls(pem), env={"TENSORFERRY_TOKEN": "other"})


def test_worker_says_that_its_master_came_back_with_another_token(commands):
    env = {"TENSORFERRY_TOKEN": SECRET}
    cluster = Cluster(commands, env=env)
    worker = cluster.start("worker", "w/0", env=env)
    assert worker.stdout.readline() == "ready\n"

    def restart(env):
        cluster.master.terminate()
        finish(cluster.master)
        return Cluster(commands, cluster.address, env=env)

    cluster = restart({"TENSORFERRY_TOKEN": "other"})
    eventually(lambda: "the token is wrong" in worker.stderr.readline())
    cluster = restart(env)
    status = "status", "--master", cluster.address
    eventually(lambda: "/job:w/" in commands.run(*status, env=env).stdout)


def test_mutual_tls_with_one_name_for_every_host(commands, pem, tmp_path):
    name = "--tls-server-name=ferry"
    flags = [*tls(pem, "named"), name, "--tls-mutual"]
    cluster = Cluster(commands, "127.0.0.1:0", *flags)
    copy_a_file(cluster, tmp_path, *flags)
    assert "wants a TLS certificate" in refusal(cluster, *tls(pem), name)
    assert "does not accept this end's" in refusal(cluster, *tls(pem, "stranger"), name)

    worker = cluster.start("worker", "c/0", "--json", *flags)
    cluster.address = json.loads(worker.stdout.readline())["address"]
    assert "wants a TLS certificate" in refusal(cluster, *tls(pem), name)
    assert "not a Tensorferry master" in refusal(cluster, *flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tls-ca=ca.crt", "need a certificate"),
        ("--tls-cert=node.crt", "go together"),
        ("--tls-cert=node.crt --tls-key=ca.key", "does not go with"),
        ("--tls-cert=node.key --tls-key=node.key", "no PEM certificate"),
        ("--tls-cert=node.crt --tls-key=node.crt", "no PEM key"),
        ("--tls-cert=node.crt --tls-key=node.key --tls-mutual", "needs an authority"),
        ("--tls-cert=node.crt --tls-key=node.key --listen=0.0.0.0:0", "token"),
    ],
)
def test_bad_tls_settings_are_named(commands, pem, flags, cause):
    result = commands.run("master", *flags.split(), cwd=pem)
    assert (result.returncode, cause in result.stderr) == (1, True), result
