"""`workbench run` as each of several ranks."""

import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import workbench as wb
from tests.cli.test_run import PROGRAM
from workbench.cli import main, torchrun

pytestmark = pytest.mark.slow

FAULTY = """
import torch.distributed as dist
def on_one_rank(module):
    return wrong(module) if dist.get_rank() else right(module)
dist.init_process_group("gloo")
lower("wrong")
lower("on_one_rank")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)


def test_torchrun_gives_one_report_with_each_finding_once():
    Path("script.py").write_text(PROGRAM + FAULTY)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port} -m workbench"
    outputs = "run --json out.json --save out.wb --html out.html --repro repro script.py"
    command = [sys.executable, *launcher.split(), *outputs.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert set(re.findall(r"exitcode\s*: (-?\d+)", done.stderr)) == {"1"}, done.stderr
    patterns = "of 3 lowerings$", r"^error\[", "^wrote "
    assert [len(re.findall(each, done.stdout, re.MULTILINE)) for each in patterns] == [1, 2, 4]
    expected = [("wrong", [0, 1]), ("on_one_rank", [1])]
    report = json.loads(Path("out.json").read_text())
    assert [(each["stage"], each["ranks"]) for each in report["findings"]] == expected
    assert [(each.stage, list(each.ranks)) for each in wb.load("out.wb").findings] == expected


def statuses(script, ranks, size):
    """Those of the ranks that start, with a store of ours in place of the agent's."""
    Path("script.py").write_text(f"{PROGRAM}\nlower('right')\n{script}")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "WORLD_SIZE": size}
    of_the_agent = {"RUN_ID": "test", "RESTART_COUNT": 0, "USE_AGENT_STORE": True}
    variables |= {f"TORCHELASTIC_{name}": value for name, value in of_the_agent.items()}

    def serve(rank):
        os.environ.update({name: str(value) for name, value in variables.items()}, RANK=str(rank))
        sys.exit(main(["run", "--json", "out.json", "script.py"]))

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=serve, args=(rank,)) for rank in ranks]
    for process in processes:
        process.start()
    for process in processes:
        process.join(900)
        process.kill()
    return [process.exitcode for process in processes]


def test_a_rank_that_never_reports_is_a_gap(monkeypatch):
    monkeypatch.setattr(torchrun, "_START_SECONDS", 2)
    assert statuses("", [1], 2) == [3]
    report = json.loads(Path("out.json").read_text())
    [gap] = report["unchecked"]
    assert (report["outcome"], gap["kind"], gap["text"][:9]) == ("incomplete", "ranks", "on rank 0")


def test_a_rank_that_dies_stops_the_others_whose_work_is_kept(capfd):
    script = """
import time
if os.environ["RANK"] == "1":
    open("ready", "w").close()
    time.sleep(900)
while not os.path.exists("ready"):
    time.sleep(0.1)
os._exit(7)
"""
    assert statuses(script, [0, 1], 2) == [2, 2]
    assert "exit status 7 on rank 0, and is stopped by SIGTERM on rank 1" in capfd.readouterr().out
    [lowering] = json.loads(Path("out.json").read_text())["lowerings"]
    assert lowering["title"].endswith("on rank 1")
