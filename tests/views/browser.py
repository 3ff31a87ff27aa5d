"""A real JupyterLab on loopback and a real Chromium, for tests, benchmarks and screenshots."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from nbformat.sign import NotebookNotary
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_MS = 120_000
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# All else is as JupyterLab comes. These would reach for the network.
_SETTINGS = {"apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False}}
# On a busy machine, an autosave can open a "File Changed" dialog over the page.
_SETTINGS["docmanager-extension/plugin"] = {"autosave": False}
_KERNEL_IS_IDLE = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.status === "idle" && kernel.connectionStatus === "connected"
        && !document.getElementById("jupyterlab-splash");
}"""
_EXECUTE = """async (code) => {
    const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    const future = kernel.requestExecute({ code, store_history: false });
    let printed = "";
    future.onIOPub = ({ content }) => (printed += content.name === "stdout" ? content.text : "");
    const { content } = await future.done;
    if (content.status !== "ok") throw new Error(`${content.ename}: ${content.evalue}`);
    return printed.trim();
}"""


def find_chromium() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        with contextlib.closing(browser):
            yield browser


def watched_page(browser: Browser, width=1440, height=1000, **options) -> tuple[Page, list[str]]:
    """A page, and a list that collects its errors and its requests to anywhere but loopback."""
    page = browser.new_page(viewport={"width": width, "height": height}, **options)
    problems: list[str] = []

    def refuse(route):
        problems.append(f"outside request: {route.request.url}")
        route.abort()

    def is_outside(url: str) -> bool:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and parts.hostname != "127.0.0.1"

    page.on("pageerror", lambda error: problems.append(f"page error: {error.stack or error}"))
    page.route(is_outside, refuse)
    return page, problems


def settled(workbench: Locator) -> Locator:
    expect(workbench).to_have_attribute("data-busy", "false", timeout=PATIENCE_MS)
    return workbench


@dataclass
class Notebook:
    page: Page

    def command(self, name: str, **arguments) -> None:
        script = "async ([name, given]) => { await jupyterapp.commands.execute(name, given); }"
        self.page.evaluate(script, [name, arguments])

    def python(self, code: str) -> str:
        """Run code in the notebook's kernel, and return what it printed."""
        return self.page.evaluate(_EXECUTE, code)

    def set_cell(self, code: str) -> None:
        self.set_cells([{"cell_type": "code", "source": code}])

    def run(self, code: str) -> None:
        self.set_cell(code)
        self.run_all()

    def run_all(self) -> None:
        self.command("notebook:run-all-cells")
        self.python("")  # It waits its turn behind the cells.
        errors = [
            o for cell in self.content().cells for o in cell.get("outputs", ()) if "ename" in o
        ]
        assert not errors, "\n".join(errors[0]["traceback"])

    def content(self) -> nbformat.NotebookNode:
        """What saving would write."""
        saved = self.page.evaluate("jupyterapp.shell.currentWidget.model.toString()")
        return nbformat.reads(saved, 4)

    def set_cells(self, cells: list[dict]) -> None:
        script = """(cells) => {
            const shared = jupyterapp.shell.currentWidget.model.sharedModel;
            const count = shared.cells.length;
            const bare = cells.map((cell) => ({ metadata: {}, ...cell, id: undefined }));
            shared.insertCells(count, bare);
            shared.deleteCellRange(0, count);
        }"""
        self.page.evaluate(script, cells)

    def cell(self, index: int) -> Locator:
        """JupyterLab draws a cell only once it is in sight."""
        self.page.evaluate("i => jupyterapp.shell.currentWidget.content.scrollToItem(i)", index)
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')

    def show(self, code: str) -> Locator:
        """Run a cell that displays a lowering, and return the workbench once it is drawn."""
        self.run(code)
        return settled(self.page.locator(".aten-workbench-live"))

    def set_theme(self, theme: str) -> None:
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {theme}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def wait_for_kernel(self) -> None:
        self.page.wait_for_function(_KERNEL_IS_IDLE, timeout=PATIENCE_MS)


@dataclass
class Lab:
    url: str
    token: str
    folder: Path

    def open(self, page: Page, content=None, trusted=False) -> Notebook:
        """A notebook is `trusted` if its outputs were made on this machine."""
        name = uuid.uuid4().hex[:8]
        content = content or nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
        content.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3"}
        if trusted:
            with NotebookNotary(data_dir=str(self.folder.parent / "jupyter_data_dir")) as notary:
                notary.sign(content)
        nbformat.write(content, self.folder / f"{name}.ipynb")
        page.goto(f"{self.url}lab/workspaces/{name}/tree/{name}.ipynb?token={self.token}")
        notebook = Notebook(page)
        notebook.wait_for_kernel()
        page.evaluate("jupyterapp.shell.collapseLeft()")
        return notebook


@contextlib.contextmanager
def jupyterlab(home: Path) -> Iterator[Lab]:
    """Everything that Jupyter writes goes under `home`. Kernels import this checkout."""
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    names += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    folders = {name: home / name.lower() for name in names}
    for plugin, settings in _SETTINGS.items():
        file = folders["JUPYTERLAB_SETTINGS_DIR"] / f"@jupyterlab/{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    notebooks, token, log = home / "notebooks", secrets.token_hex(16), home / "jupyter.log"
    notebooks.mkdir()
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0"),
        *("--allow-root", f"--IdentityProvider.token={token}", f"--notebook-dir={notebooks}"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"),
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = os.environ | {name: str(folder) for name, folder in folders.items()}
    environment["PYTHONPATH"] = str(ROOT)
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            yield Lab(_url_of(server, folders["JUPYTER_RUNTIME_DIR"], log), token, notebooks)
        finally:
            server.terminate()
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                server.kill()


def _url_of(server: subprocess.Popen, runtime: Path, log: Path) -> str:
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while server.poll() is None and time.monotonic() < deadline:
        if "is running at" in log.read_text():
            return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
