import json
import os
from pathlib import Path

from manual import stage

os.environ |= {"TENSORFERRY_SECONDS": "0.01", "TENSORFERRY_REPEATS": "1"}

stage.master()
for name in "w/0", "w/1":
    stage.command("tensorferry", "worker", "--master=127.0.0.1", "--name", name).expect("ready")
table = stage.shell("--html")
assert all(word in table for word in ("pingpong", "64 MiB", "kv", "weights", "w/1")), table
assert "<svg" in Path("report.html").read_text()

# Runs this short may well differ by a tenth, and the status must then be 1.
comparison = stage.start("--baseline", TENSORFERRY_SIZES="8,1M")
output = comparison.finish(statuses=(0, 1))
assert comparison.popen.returncode == ("went from" in output), output
assert [row["verified"] for row in json.loads(Path("before.json").read_text())["results"]] == [
    True
] * 4
