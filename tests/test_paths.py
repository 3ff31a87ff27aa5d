import os
import stat
from pathlib import Path

import pytest

from workbench.errors import WorkbenchError
from workbench.paths import as_path, atomic_write, require_writable, shared_path


def is_note(path):
    return path.read_bytes().startswith(b"note")


def write(path, content=b"note: new"):
    with atomic_write(path, is_note, "a note") as file:
        file.write(content)


def test_only_a_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert as_path("~/a.wb") == tmp_path / "a.wb"
    assert as_path("~draft.wb") == Path("~draft.wb")


@pytest.mark.parametrize("path", [None, 3, b"a.wb", "a\0b", "a\ud800"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(WorkbenchError, match="is not a path"):
        as_path(path)


@pytest.mark.parametrize("old", [None, b"", b"note: old"])
def test_a_new_or_empty_file_or_one_of_the_kind_is_written(tmp_path, old):
    path = tmp_path / ("n" * 255)
    if old is not None:
        path.write_bytes(old)
    write(path)
    assert path.read_bytes() == b"note: new"
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_of_another_kind_stays(tmp_path):
    (path := tmp_path / "train.py").write_text("print()")
    for attempt in (write, lambda path: require_writable(path, is_note, "a note")):
        with pytest.raises(WorkbenchError, match="exists and is not a note"):
            attempt(path)
    assert path.read_text() == "print()"


@pytest.mark.parametrize(
    ("error", "raised"), [(OSError(28, "full"), WorkbenchError), (KeyboardInterrupt(), None)]
)
def test_a_failure_keeps_the_old_file_and_leaves_nothing(tmp_path, error, raised):
    (path := tmp_path / "a").write_bytes(b"note: old")
    with pytest.raises(raised or type(error)), atomic_write(path, is_note, "a note") as file:
        file.write(b"note: ha")
        raise error
    assert path.read_bytes() == b"note: old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_and_permissions_are_kept(tmp_path):
    (real := tmp_path / "real").write_bytes(b"note: old")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write(link)
    assert link.is_symlink() and real.read_bytes() == b"note: new"
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", [".", "missing/a", "n" * 300, "loop", "file/a"])
def test_a_place_that_cannot_hold_a_file_is_refused_ahead(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    with pytest.raises(WorkbenchError, match="cannot write"):
        require_writable(tmp_path / name, is_note, "a note")


def test_redirected_output_is_added_to(capfd):
    os.write(1, b"report\n")
    write("/dev/stdout")
    os.write(1, b"\nend")
    assert capfd.readouterr().out == "report\nnote: new\nend"


def test_sources_are_named_from_their_project_or_package(tmp_path, monkeypatch):
    home = tmp_path / "alice"
    for name in (".git", "alice/.git", "alice/p/pyproject.toml", "alice/x/pkg/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setenv("HOME", str(home))
    expected = {
        f"{home}/p/src/model.py:12": "src/model.py:12",
        f"{home}/p/.venv/lib/site-packages/timm/layers/mlp.py": "timm/layers/mlp.py",
        f"{home}/x/pkg/passes.py": "pkg/passes.py",
        f"{home}/x/script.py": "script.py",
        f"{home}/script.py": "script.py",
        "C:\\Users\\bob\\model.py": "model.py",
    }
    assert {path: shared_path(path) for path in expected} == expected
    for path in ("src/model.py", "Cell In[13]:8", "<eval_with_key>.3", ""):
        assert shared_path(path) == path
