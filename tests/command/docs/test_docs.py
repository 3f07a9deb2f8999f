"""The manual is true: its code runs, and its links lead somewhere.

Every fenced block in README.md, CONTRIBUTING.md and docs/*.md is one of two kinds.

- It is run by its page's scene, manual/scenes/PAGE.py, which gives it a cluster, peers, files and
  tensors, and checks the outcome. manual/stage.py has the calls for that. A scene has an empty
  folder and a host of its own, made of namespaces, with only loopback and 10.0.0.1. So fixed ports
  are free, no other host can be reached, and whatever it starts ends with it.
- It has the line `<!-- not run: REASON -->` before its fence. Its syntax is still checked, and
  that the subcommands, flags and scripts in it exist.

A block that is neither fails the test.
"""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import COMMAND, LONG_WAIT, ROOT
from manual.pages import SCENES, Page, all_pages, spans
from manual.usage import read_usage, unknown_words

PAGES = all_pages()
MARKED = [block for page in PAGES for block in page.blocks if block.reason]
PREFIX = Path(COMMAND).absolute().parents[1]
SKIPPED = 77  # A scene's exit status.

NAMESPACES = ["unshare", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"]
NAMESPACES += ["--map-root-user"] if os.geteuid() else []
NETWORK = """
    mount -t sysfs none /sys
    ip link set lo up
    ip link add eth0 up type veth peer name wire
    ip link set wire up
    ip address add 10.0.0.1/24 dev eth0
    until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done
    "$@"
"""


@pytest.fixture(scope="module")
def usage():
    return read_usage(COMMAND)


@pytest.fixture(scope="module")
def own_host():
    prefix = [*NAMESPACES, "sh", "-ec", NETWORK, "sh"]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True, timeout=LONG_WAIT)
    if trial.returncode:
        pytest.skip(f"needs iproute2 and the right to make namespaces: {trial.stderr}")
    return prefix


@pytest.mark.parametrize("page", [page for page in PAGES if page.runnable], ids=str)
def test_blocks_run(page, own_host, tmp_path):
    blocks = ", ".join(map(str, page.runnable))
    assert page.scene.exists(), f"{blocks}: run these from {page.scene}, or mark them"
    env = {name: value for name, value in os.environ.items() if not name.startswith("TENSORFERRY_")}
    env |= {
        "PATH": f"{PREFIX}/bin:{Path(sys.executable).parent}:{env['PATH']}",
        "PYTHONPATH": f"{PREFIX}/python:{Path(__file__).parent}",
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "MANUAL_PAGE": str(page.path),
        "MANUAL_TIMEOUT": str(2 * LONG_WAIT),
        # For a machine under load.
        "TENSORFERRY_TIMEOUT": str(LONG_WAIT),
        "TENSORFERRY_HEARTBEAT_MISSES": "100",
    }
    result = subprocess.run(
        [*own_host, sys.executable, "-m", "manual"],
        env=env,
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=3 * LONG_WAIT,
    )
    if result.returncode == SKIPPED:
        pytest.skip(result.stdout.strip())
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_scene_has_blocks_to_run():
    assert set(SCENES.glob("*.py")) <= {page.scene for page in PAGES if page.runnable}


def check_shell(text):
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)


@pytest.mark.parametrize("block", MARKED, ids=str)
def test_marked_blocks_are_well_formed(block):
    parsers = {
        "sh": check_shell,
        "python": ast.parse,
        "json": json.loads,
        "yaml": lambda text: list(yaml.safe_load_all(text)),
    }
    assert block.language, "name its language, or `text`"
    if block.language in parsers:
        parsers[block.language](block.text)
    paths = re.findall(r"(?<![\w./-])(?:scripts|deploy|examples|tests|\.ci)/[\w./-]*", block.text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_subcommands_and_flags_exist(page, usage):
    texts = spans(page.prose) + [block.text for block in page.blocks if block.language == "sh"]
    assert [word for text in texts for word in unknown_words(text, usage)] == []


def test_unknown_subcommands_and_flags_are_found(usage):
    text = "tensorferry job list --json \\\n --nope\nsrun -N 2 tensorferry job lost # --fine"
    assert list(unknown_words(text, usage)) == ["job list --nope", "job lost"]


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        return target.exists() and (not anchor or anchor in Page(target).anchors())

    assert "```" not in page.prose, "a fence is not closed"
    assert "<!-- not run" not in page.prose, "a marker has no reason, or no fence after it"
    assert [link for link in page.links() if "://" not in link and not leads_somewhere(link)] == []
