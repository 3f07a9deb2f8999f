import shutil
from pathlib import Path

from manual import stage
from manual.pages import ROOT

if not shutil.which("kubectl"):
    stage.skip("needs kubectl on the PATH")

shutil.copytree(ROOT / "deploy/kubernetes", "deploy/kubernetes")
Path("kustomization.yaml").write_text(stage.block("resources:").text)
rendered = stage.command("kubectl", "kustomize", ".").finish()
assert rendered.count("image: my-team/tensorferry:0.1.0") == 3, rendered
assert "replicas: 8" in rendered, rendered
