import filecmp
from pathlib import Path

import numpy as np
from manual import stage
from safetensors.numpy import save_file

Path("distilgpt2").mkdir()
Path("distilgpt2/config.json").write_text("{}")
save_file({"w": np.arange(1000)}, "distilgpt2/model.safetensors")

stage.master()
assert "published" in stage.shell("tensorferry publish")
files = ["config.json", "model.safetensors"]
assert filecmp.cmpfiles("distilgpt2", "models/distilgpt2", files, shallow=False)[0] == files
