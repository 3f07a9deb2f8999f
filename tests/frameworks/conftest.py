"""The adapters in the real frameworks. `scripts/test frameworks` runs these through `run`.

Tests that CI leaves out are marked `full`.
"""

import os

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "full: too slow for `scripts/test frameworks quick`")
    if not os.environ.get("TENSORFERRY_TEST_ISOLATED"):
        raise pytest.UsageError("start these tests with tests/frameworks/run, in its own network")
