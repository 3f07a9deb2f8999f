"""Plays the scene of the page in MANUAL_PAGE. test_docs.py gives it a host of its own."""

import faulthandler
import os
import runpy

from . import stage

faulthandler.dump_traceback_later(int(os.environ["MANUAL_TIMEOUT"]), exit=True)
try:
    runpy.run_path(str(stage.PAGE.scene))
finally:
    stage.close()
left = [str(block) for block in stage.PAGE.runnable if block not in stage.taken]
assert not left, f"{stage.PAGE.scene} runs none of these, and they have no marker: {left}"
