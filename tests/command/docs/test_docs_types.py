"""The manual's Python passes `mypy --strict`, and mistakes in a program do not.

Each block is checked as a module. manual/names.py has the types of what it takes from its scene.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

from conftest import COMMAND, ROOT
from manual import names
from manual.pages import all_pages

MISTAKES = {
    'ferry.Worker.from_env(transprot="tcp")': "call-arg",
    'ferry.Worker.from_env(rdma_rails="2")': "arg-type",
    "ferry.Worker.ifrom_env(time_out=1)": "call-arg",
    'ferry.Worker.istart("a/0", gpus=0)': "arg-type",
    'session.ibarrier("x", jobs="a")': "call-arg",
    'worker.ijoin("x").wait().sned': "attr-defined",
    "ferry.wait([client.ilist_jobs()], first=True)[0][0].wait()[0].nmae": "attr-defined",
}


def bound_names(tree):
    updated = {node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in updated:
            yield node.id
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name


def as_module(text, page="", first_line=2):
    """What comes before the text takes one line, so that mypy's line numbers are the page's."""
    own = set(bound_names(ast.parse(text)))
    given = names.EVERYWHERE | names.BY_PAGE.get(page, {})
    declared = [f"{name}: {kind}" for name, kind in given.items() if name not in own]
    return "; ".join([names.IMPORTS, *declared]) + "\n" * (first_line - 1) + text


def test_blocks_pass_and_mistakes_do_not(tmp_path):
    blocks = [each for page in all_pages() for each in page.blocks if each.language == "python"]
    assert len(blocks) > 20
    for block in blocks:
        module = as_module(block.text, block.path.name, block.line)
        (tmp_path / f"{block.path.stem}_md_{block.line}.py").write_text(module)
    (tmp_path / "mistakes.py").write_text(as_module("\n".join(MISTAKES)))

    # From the root, it shares scripts/lint's cache, and reading PyTorch's types takes long.
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", *tmp_path.glob("*.py")],
        cwd=ROOT,
        env=os.environ | {"MYPYPATH": str(Path(COMMAND).absolute().parents[1] / "python")},
        capture_output=True,
        text=True,
    )
    errors = [line for line in result.stdout.splitlines() if ": error: " in line]
    assert not [line for line in errors if "mistakes.py" not in line], result.stdout
    found = re.findall(r"(?m)mistakes\.py:(\d+): error: .*\[(.+)\]$", result.stdout)
    expected = [(str(line), code) for line, code in enumerate(MISTAKES.values(), start=2)]
    assert found == expected, result.stdout + result.stderr
