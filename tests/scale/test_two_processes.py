import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import worker
from toys import blob_tasks, quick


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-m", "torch.distributed.run", *options, worker.__file__, folder]
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=300)
    return folder


@pytest.mark.parametrize("name", worker.NAMES)
def test_two_processes_give_the_result_of_one(folder, name):
    expected = worker.results(name)
    tolerance = 1e-8 if name in worker.CASES else 1e-3  # The others train in single precision.
    first, second = (np.load(folder / f"{rank}.npz")[name] for rank in (0, 1))
    np.testing.assert_allclose(first, expected, atol=tolerance)
    np.testing.assert_allclose(first, second, atol=1e-8)


def test_different_tasks_or_a_lost_worker_give_an_error_and_no_model(folder):
    different, lost = (folder / "failures.txt").read_text().splitlines()
    assert different.startswith("False: ") and "same tasks" in different
    assert lost.startswith("False: Lost contact")


def test_without_a_process_group_the_error_names_torchrun():
    with pytest.raises(RuntimeError, match="torchrun"):
        quick(distributed=True).fit(blob_tasks(4))
