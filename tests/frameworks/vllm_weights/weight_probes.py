"""A vLLM worker extension, through which tests look into a rank and stall it."""

import os
from pathlib import Path

from waiting import eventually

import tensorferry as ferry


class Probes:
    def stall_next_fetch(self, path):
        """Rank 1 creates that file, and goes on once it has been removed."""
        fetch, flag = ferry.Session.fetch, Path(path)

        def stalled(*arguments, **options):
            ferry.Session.fetch = fetch
            flag.touch()
            eventually(lambda: not flag.exists())
            return fetch(*arguments, **options)

        if self.rank == 1:
            ferry.Session.fetch = stalled

    def count_threads_and_files(self):
        return [len(os.listdir(f"/proc/self/{each}")) for each in ("task", "fd")]
