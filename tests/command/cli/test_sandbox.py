"""On a kernel that does not say who owns a socket, as in some sandboxes."""

import ctypes
import errno
import platform
import socket
import struct

import pytest

SOCKET_CALL = {"x86_64": 41, "aarch64": 198}.get(platform.machine())
pytestmark = pytest.mark.skipif(SOCKET_CALL is None, reason="the number of socket() is not known")


def refuse_sock_diag():
    """Installs a seccomp filter that fails socket(AF_NETLINK, ..., NETLINK_SOCK_DIAG)."""
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    rules = [
        (load, 0, 0, 0),  # The call's number.
        (jump_if_equal, 0, 5, SOCKET_CALL),
        (load, 0, 0, 16),  # Its first argument.
        (jump_if_equal, 0, 3, socket.AF_NETLINK),
        (load, 0, 0, 32),  # Its third.
        (jump_if_equal, 0, 1, 4),
        (give, 0, 0, 0x00050000 | errno.EPROTONOSUPPORT),
        (give, 0, 0, 0x7FFF0000),  # Allow.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, filter_mode, program, 0, 0) == 0


def test_master_without_credentials_asks_for_a_token(commands):
    result = commands.run("master", "--listen=127.0.0.1:0", preexec_fn=refuse_sock_diag)
    assert result.returncode == 1
    assert "does not say which user owns a socket" in result.stderr
    assert "TENSORFERRY_TOKEN" in result.stderr


@pytest.mark.parametrize(
    "command",
    [["doctor"], ["bench", "--op=send", "--sizes=8", "--seconds=0.02"]],
    ids=lambda c: c[0],
)
def test_commands_with_a_master_of_their_own_need_no_setting(commands, command):
    result = commands.run(*command, preexec_fn=refuse_sock_diag)
    assert result.returncode == 0, result.stderr
    assert "shm" in result.stdout
