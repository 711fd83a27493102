"""Trains one rank of the batch stage's trial, and reports the result to gpucheck's worker.

Usage: confirm_training SOCKET_DESCRIPTOR
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any

from job_spec import ModelError
from worker_channel import WorkerChannel


def run_trial(channel: WorkerChannel) -> dict[str, Any]:
    """Returns the final status."""
    try:
        channel.begin_phase("importing PyTorch and transformers")
        from distributed_training import train_model
        from training_memory import is_out_of_memory

        try:
            return {"state": "trained", "measurement": train_model(channel)}
        except Exception as error:
            if is_out_of_memory(error):
                return {"state": "out-of-memory"}
            raise
    except (ModelError, ModuleNotFoundError) as error:
        return {"state": "unsupported", "message": str(error)}
    except Exception as error:
        return {"state": "error", "message": f"{type(error).__name__}: {error}"}


def close_inherited_descriptors(socket_descriptor: int) -> None:
    """A CPU rank's worker is an MPI process, and MPI opens its listening sockets without close-on-exec."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The list includes its own directory, which is closed by now.
            if descriptor > 2 and descriptor != socket_descriptor and os.get_inheritable(descriptor):
                os.close(descriptor)


def main() -> None:
    socket_descriptor = int(sys.argv[1])
    close_inherited_descriptors(socket_descriptor)
    channel = WorkerChannel(socket_descriptor)
    channel.send_status(**run_trial(channel))
    # The leader kills all ranks together. An earlier exit would make the other ranks fail with a connection error.
    threading.Event().wait()


if __name__ == "__main__":
    main()
