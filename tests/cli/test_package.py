"""The wheel, used from outside the checkout."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from importlib import metadata
from pathlib import Path

import pytest

from workbench import cli

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    build = ["build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run([sys.executable, "-m", *build], check=True, capture_output=True)
    install = [
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        folder,
        *folder.glob("*.whl"),
    ]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    return folder


def start(installed, folder, *arguments):
    homes = {
        f"JUPYTER_{name}_DIR": str(folder / ".jupyter") for name in ("CONFIG", "DATA", "RUNTIME")
    }
    return subprocess.Popen(
        [installed / "bin" / "workbench", *arguments],
        cwd=folder,
        env=os.environ | homes | {"PYTHONPATH": str(installed)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_until_listening(port):
    """Jupyter prints its address just before it binds it."""
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)


def test_the_wheel_has_the_pytest_plugin(installed):
    [wheel] = metadata.distributions(path=[str(installed)])
    [plugin] = wheel.entry_points.select(group="pytest11")
    assert (installed / f"{plugin.module}.py").exists()


def test_demo(installed, tmp_path):
    demo = start(installed, tmp_path, "demo")
    output = demo.communicate(timeout=300)[0]
    assert demo.returncode == 0
    assert output.startswith("error[crash]: pass 3 `remove_clones` breaks")
    assert "and 11 more like it" in output


def test_lab_serves_the_notebooks_on_loopback_behind_a_token(installed, tmp_path):
    with start(installed, tmp_path, "lab", "--no-browser", "--port", "18888") as lab:
        try:
            addresses = (
                re.search(r"http://127.0.0.1:(\d+)/\S*token=(\w+)", line) for line in lab.stdout
            )
            port, token = next(filter(None, addresses)).groups()
            wait_until_listening(int(port))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            url = f"http://127.0.0.1:{port}/api/contents"
            with pytest.raises(urllib.error.HTTPError, match="403"):
                direct.open(url, timeout=60)
            listing = json.load(direct.open(f"{url}?token={token}", timeout=60))["content"]
        finally:
            lab.send_signal(signal.SIGTERM)
    shipped = {path.name for path in (ROOT / "notebooks").glob("*.ipynb")}
    assert {entry["name"] for entry in listing} == shipped
    assert {path.name for path in (tmp_path / "workbench-notebooks").iterdir()} == shipped


def test_copying_never_overwrites_an_edit(tmp_path):
    first = cli.copy_notebooks(tmp_path / "new" / "folder")[0]
    assert first.name.startswith("01")
    first.write_text("my edits")
    assert cli.copy_notebooks(first.parent)[0].read_text() == "my edits"


def test_a_folder_that_cannot_be_made(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["lab", str(tmp_path / "file")]) == 2
    assert "name a folder" in capsys.readouterr().err
