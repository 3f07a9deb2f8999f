"""The check of the include rule can fail."""

import subprocess
import sys

import pytest
from conftest import ROOT


@pytest.mark.parametrize(
    ("path", "header", "allowed"),
    [
        ("runtime/a.cc", "control/b.h", True),
        ("dataplane/backends/ucx/a.cc", "ucp/api/ucp.h", True),
        ("dataplane/link/a.cc", "ucp/api/ucp.h", False),
        ("cli/a.cc", "dataplane/backends/ucx/context.h", False),
        ("base/a.cc", "runtime/b.h", False),
        ("dataplane/a.cc", "control/b.h", False),
        ("control/a.cc", "dataplane/b.h", False),
        ("control/a.cc", "../dataplane/b.h", False),
        ("runtime/a.cc", "proto/services.grpc.pb.h", False),
        ("include/a.h", "google/protobuf/message.h", False),
        ("devices/a.cc", "cuda.h", False),
        ("examples/a.cc", "base/b.h", False),
    ],
)
def test_include_rule(tmp_path, path, header, allowed):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(f'#include "{header}"\n')
    command = [sys.executable, ROOT / "scripts/check_includes.py", path]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, header in result.stdout) == (0 if allowed else 1, not allowed)
