"""The manual leaves out no public name, and quotes only messages that exist."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from conftest import COMMAND, ROOT
from manual.pages import Page, all_pages, spans
from manual.usage import read_usage

PYTHON_NAMES = """
import inspect, json, tensorferry as ferry
names = set(ferry.__all__)
for kind in filter(inspect.isclass, (getattr(ferry, name) for name in ferry.__all__)):
    for base in kind.__mro__:
        if base.__module__.startswith("tensorferry"):
            names |= {name for name, member in vars(base).items()
                      if isinstance(member, property) or inspect.isroutine(member)}
for kind in ferry.Master, ferry.Worker, ferry.Client:
    names |= set(inspect.signature(kind).parameters)
print(json.dumps([name for name in names if not name.startswith("_")]))
"""
NOT_THE_PRODUCT = {"build", "tests", "examples"}


def words_of(name):
    return set(re.findall(r"\w+", " ".join(spans(Page(ROOT / "docs" / name).prose))))


def test_the_python_page_has_every_public_name():
    env = os.environ | {"PYTHONPATH": str(Path(COMMAND).parents[1] / "python")}
    names = json.loads(subprocess.check_output([sys.executable, "-c", PYTHON_NAMES], env=env))
    assert {"Worker", "isend", "rdma_rails"} <= set(names)
    assert set(names) - words_of("python.md") == set()


def test_the_cpp_page_has_every_public_type_and_function():
    names = set()
    for header in ROOT.glob("include/tensorferry/*.h"):
        text = re.sub(r"(?s)namespace internal \{.*?\}  // namespace", "", header.read_text())
        text = re.sub(r"//.*", "", text)
        names |= set(
            re.findall(r"(?m)^(?:enum class|class|struct|using) (?:\S+ )??(\w+) [{:=]", text)
        )
        names |= set(re.findall(r"(?m)^ {0,2}\w[^=(\n]*[\w>&*] ([A-Z]\w+)\(", text))
    assert {"Worker", "SendOptions", "PathTo", "Future"} <= names
    assert names - words_of("cpp.md") - {"Impl"} == set()


def test_the_manual_has_every_subcommand_and_flag():
    code = "\n".join(span for page in all_pages() for span in spans(page.prose))
    usage = read_usage(COMMAND)
    assert "--shuffle-seed" in usage["job", "submit"]
    assert set().union(*usage.values()) - set(re.findall(r"--[\w-]+", code)) == set()
    subcommands = [" ".join(words) for words in usage]
    assert [
        name for name in subcommands if not re.search(rf"(?m)^(tensorferry )?{name}\b", code)
    ] == []


def test_troubleshooting_quotes_the_source():
    folders = [each for each in ROOT.glob("[!.]*/") if each.name not in NOT_THE_PRODUCT]
    files = [
        path for each in folders for path in each.rglob("*") if path.suffix in (".cc", ".h", ".py")
    ]
    source = "\n".join(path.read_text() for path in files)
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # A literal may go on over several lines.
    _, _, tables = Page(ROOT / "docs/troubleshooting.md").prose.partition("\n## ")
    quotes = [quote for cell in re.findall(r"(?m)^\| (`.*?) \|", tables) for quote in spans(cell)]
    assert quotes
    pieces = [piece.strip() for quote in quotes for piece in quote.split("…")]
    assert [piece for piece in pieces if not re.search(f'".*{re.escape(piece)}.*"', source)] == []
