"""Tests a job of two local processes, with two devices each."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_two_processes_build_the_same_programs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    log_paths = [tmp_path / f"{index}.log" for index in range(2)]
    job_command = [sys.executable, "-m", "tests.sharding.distributed_job"]
    repository_root = Path(__file__).parents[2]
    processes = []
    try:
        for index, log_path in enumerate(log_paths):
            command = [*job_command, port, str(index), tmp_path]
            with log_path.open("w") as log:
                process = subprocess.Popen(command, cwd=repository_root, stdout=log, stderr=log)
                processes.append(process)
        exit_codes = [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    logs = [log_path.read_text() for log_path in log_paths]
    assert exit_codes == [0, 0], "\n".join(logs)
    digests = [[line for line in log.splitlines() if "program " in line] for log in logs]
    assert digests[0] == digests[1] and len(digests[0]) == 4
