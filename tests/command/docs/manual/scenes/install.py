import os
import shutil
from pathlib import Path

from manual import stage
from manual.pages import ROOT

assert "link protocol" in stage.shell("tensorferry --version")

prefix = Path("installed").absolute()
stage.command("cmake", "--install", stage.PREFIX, "--prefix", prefix).finish()
shutil.copy(ROOT / "examples/send_receive.cc", "trainer.cc")

Path("CMakeLists.txt").write_text(stage.block("find_package").text)
stage.command("cmake", "-GNinja", "-Bb", f"-DCMAKE_PREFIX_PATH={prefix}").finish()
stage.command("cmake", "--build", "b").finish()
assert "received" in stage.command("b/trainer").finish()

(description,) = prefix.glob("**/tensorferry.pc")
known = os.environ.get("PKG_CONFIG_PATH", "")
stage.shell("pkg-config", PKG_CONFIG_PATH=f"{description.parent}:{known}")
libraries = f"{description.parents[1]}:{os.environ.get('LD_LIBRARY_PATH', '')}"
assert "received" in stage.command("./trainer", LD_LIBRARY_PATH=libraries).finish()
