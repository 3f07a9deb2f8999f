"""Each rank of a launch sends a tensor to the next, and says by which path it went.

It runs unchanged under Slurm, torchrun and mpirun, and is a start for a program of your own.
"""

import socket
import sys

import numpy as np

import tensorferry as ferry

JOB = "ring"
ELEMENTS = 1 << 20


def main() -> int:
    with ferry.Worker.from_env(job=JOB) as worker:
        ranks = worker.world_size
        if ranks is None:
            sys.exit("the launcher does not say how many ranks there are; set WORLD_SIZE")
        before, after = (worker.task - 1) % ranks, (worker.task + 1) % ranks
        session = worker.join("ring", wait_for={JOB: ranks})

        sent = session.isend("x", np.full(ELEMENTS, worker.task), to=f"{JOB}/{after}")
        received = session.recv("x", source=f"{JOB}/{before}")
        sent.wait()
        if not np.array_equal(received, np.full(ELEMENTS, before)):
            sys.exit(f"{JOB}/{worker.task} received the wrong values")

        transport = session.path_to(f"{JOB}/{after}").transport
        # One write, so that the ranks' lines do not mix.
        sys.stdout.write(
            f"{JOB}/{worker.task} on {socket.gethostname()} sent to {JOB}/{after} by {transport}\n"
        )
        session.barrier("done")  # Nobody leaves while another still asks for the path to it.
    return 0


if __name__ == "__main__":
    sys.exit(main())
