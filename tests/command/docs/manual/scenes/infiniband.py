from manual import stage

report = stage.shell("tensorferry doctor").splitlines()
assert report[0].startswith("UCX"), report
assert "GPU memory, to a host like this one" in report[-1], report
