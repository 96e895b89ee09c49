"""Runs a module as the two ranks of a job."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def results_of_two_ranks(module, folder):
    """The module gets the folder and its rank, and saves its results there as RANK.pt."""
    command, root = (sys.executable, "-m", module, folder), Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in range(2)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def run_as_rank(work):
    """The whole of such a module's run: it saves what `work(folder)` returns, and exits."""
    folder, rank = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n[:2] == "lo")
    store, patience = dist.FileStore(f"{folder}/store", 2), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    torch.save(work(folder), f"{folder}/{rank}.pt")
    dist.barrier()
    # Gloo's threads may still be running while Python shuts down, which now and then aborts it.
    sys.stdout.flush()
    os._exit(0)
