import json
import os
import shutil
import urllib.error
import urllib.request
from pathlib import Path

from manual import stage
from manual.pages import ROOT

if not (shutil.which("nft") and shutil.which("prometheus")):
    stage.skip("needs nft and prometheus on the PATH")

os.environ |= {"TENSORFERRY_SECONDS": "0.01", "TENSORFERRY_REPEATS": "1"}
Path("deploy").symlink_to(ROOT / "deploy")
Path("token").write_text("secret\n")
settings = stage.block("export").text


def in_a_shell(piece, **env):
    return stage.command("bash", "-euc", settings + stage.block(piece).text, **env)


def count_scraped():
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open("http://127.0.0.1:9090/api/v1/query?query=up") as response:
            return sum(each["value"][1] == "1" for each in json.load(response)["data"]["result"])
    except urllib.error.URLError:
        return 0


stage.shell("nft --define")
assert "7430-7469" in stage.command("nft", "list", "ruleset").finish()
in_a_shell("tensorferry master").finish()
workers = [in_a_shell("tensorferry worker", N=str(n)) for n in range(4)]
stage.eventually(lambda: all("ready" in worker.output for worker in workers))
in_a_shell("--config.file").finish()
table = in_a_shell("all-pairs").finish()
assert all(f"node/{n}" in table for n in range(4)), table
assert "<svg" in Path("links.html").read_text()
stage.eventually(lambda: count_scraped() == 5)
