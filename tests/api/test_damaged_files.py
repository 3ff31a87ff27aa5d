"""A file that is not as it was saved gives a `WorkbenchError`, and never runs any code."""

import hashlib
import json
import os
import random
import zipfile
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.rewrites import aten, retarget
from workbench.cli import main
from workbench.errors import NotTried
from workbench.files import container


@pytest.fixture(scope="module")
def lowering():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
    wrong = retarget(aten.tanh.default, aten.sin.default, "wrong")
    shapes = {"input": {0: torch.export.Dim.AUTO}}
    inputs = {"input": torch.randn(2, 3)}
    return wb.debug(model, (), [wrong], kwargs=inputs, dynamic_shapes=shapes, decompose=False)


@pytest.fixture
def path(lowering, tmp_path):
    return lowering.save(tmp_path / "bug.wb")


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repack(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def rewrite(path, edit, files=None):
    """Edit the JSON, and set the digest right, so that the reader's own checks are reached."""
    files = dict(files or members(path))
    header, content = (json.loads(files[name]) for name in ("header.json", "content.json"))
    edit(content)
    files["content.json"] = json.dumps(content).encode()
    header["sha256"] = hashlib.sha256(files["content.json"]).hexdigest()
    repack(path, files | {"header.json": json.dumps(header)})


def test_damaged_bytes_are_refused_or_harmless(lowering, path):
    whole, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        data, at = bytearray(whole), chance.randrange(len(whole))
        damage = chance.choice(
            [b"", bytes([data[at] ^ 1 << chance.randrange(8)]), chance.randbytes(9)]
        )
        data[at : chance.choice([at + 1, at + 9, None])] = damage
        path.write_bytes(data)
        try:
            loaded = wb.load(path)
        except wb.WorkbenchError:
            refused += 1
        else:
            assert loaded.findings == lowering.findings
            assert torch.equal(loaded[-1].value("tanh"), lowering[-1].value("tanh"))
    assert refused > 250


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def test_senseless_json_is_refused_or_can_be_shown(path):
    files, chance, refused = members(path), random.Random(0), 0

    def spoil(content):
        holder, key = chance.choice(list(places(content)))
        if chance.random() < 0.2:
            del holder[key]
        else:
            holder[key] = chance.choice([None, -1, 0, 2**70, 1.5, "", "x", [], {}, [[]], True])

    for _ in range(300):
        rewrite(path, spoil, files)
        try:
            assert "stage" in repr(wb.load(path))
        except wb.WorkbenchError:
            refused += 1
    assert refused > 150


def with_header(**changes):
    def change(path):
        files = members(path)
        repack(
            path, files | {"header.json": json.dumps(json.loads(files["header.json"]) | changes)}
        )

    return change


def without_tensors(path):
    repack(path, {name: data for name, data in members(path).items() if name.endswith("json")})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "cut short"),
        (lambda path: path.write_bytes(b""), "not a workbench file"),
        (lambda path: path.write_text("<html>"), "not a workbench file"),
        (lambda path: torch.save({}, path), "not a workbench file"),
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
        (with_header(version=3), "version 3, newer than"),
        (with_header(sha256="0"), "has changed since it was saved"),
        (with_header(padding=" " * 2**20), "too large"),
        (without_tensors, "damaged"),
    ],
)
def test_the_error_says_what_is_wrong(path, change, words):
    change(path)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.load(path)


def test_tensors_that_do_not_fit_are_not_read(path, monkeypatch):
    monkeypatch.setattr(container, "free_bytes", lambda device: 10)
    with pytest.raises(wb.WorkbenchError, match="too large"):
        wb.load(path)


def graphs(content):
    return [module for module in content["modules"] if module.get("is_graph")]


def on_the_call(**changes):
    return lambda content: graphs(content)[-1]["nodes"][-2].update(changes)


VERSION_1 = Path(__file__).parents[1] / "compatibility/saved_files/version_1/dynamic_shapes.wb"


@pytest.fixture(params=["version 1", "version 2"])
def files(request, path):
    return members(VERSION_1 if request.param == "version 1" else path)


def sized(size):
    def edit(content):
        next(row for row in content["tensors"] if row["kind"] == "fake")["shape"] = [{"int": size}]

    return edit


def with_huge_example(content):
    content["symbols"]["s1"] = {"is": ["integer"], "example": 2**60, "range": [2, "int_oo"]}
    sized(["PowByNatural", 3, "s1"])(content)


def with_doubling_modules(content):
    for _ in range(60):
        below = len(content["modules"]) - 1
        content["modules"].append({"children": {"a": below, "b": below}})


@pytest.mark.parametrize(
    "edit",
    [
        sized(["Pow", 9, ["Pow", 9, 9]]),
        sized(["Pow", ["Pow", ["Pow", ["Pow", 99, 99], 99], 99], 99]),
        sized(["LShift", 1, 10**12]),
        sized(["TruncToInt", ["FloatPow", 9.0, 1e12]]),
        with_huge_example,
        with_doubling_modules,
        on_the_call(args=[{"tuple": {"range": [0, 10**15, 1]}}]),
        lambda content: content.update(padding=[[]] * 4_000_000),
    ],
)
def test_a_small_file_that_stands_for_endless_work_is_refused(files, edit, path):
    rewrite(path, edit, files)
    with pytest.raises(wb.WorkbenchError, match=r"too large|damaged"):
        wb.load(path)


def test_records_of_version_1_that_double_at_each_level_are_refused(path):
    def edit(content):
        records = content["records"]
        step = next(row for row in records if "gave_graph" in row)
        for _ in range(60):
            bodies = {name: [name, step["lineage"]] for name in "ab"}
            records.append({"same": {}, "counterparts": {}, "origins": {}, "bodies": bodies})
            step["lineage"] = len(records) - 1

    rewrite(path, edit, members(VERSION_1))
    with pytest.raises(wb.WorkbenchError, match="far too often"):
        wb.load(path)


def test_what_packs_too_well_is_saved_so_that_it_opens(path):
    assert len(wb.load(wb.Recording(notes=["a " * 5_000_000]).save(path)).notes[0]) == 10**7


def test_a_field_of_a_later_release_is_ignored(lowering, path):
    rewrite(path, lambda content: content["lowerings"][0].update(colour="green"))
    assert wb.load(path).findings == lowering.findings


def test_a_file_of_another_kind_is_not_replaced(lowering, path):
    torch.save({}, path)
    with pytest.raises(wb.WorkbenchError, match=r"is not a \.wb file"):
        lowering.save(path)
    assert torch.load(path) == {}


def edits(marker):
    code = f"open({str(marker)!r}, 'w')"
    name = f"x = {code}; y"
    text = {"object": {"text": code, "fields": {}}}
    return [
        on_the_call(name=name),
        on_the_call(kwargs={f"a={code}, b": 1}),
        on_the_call(args=[text]),
        on_the_call(args=[{"slice": [text, 1, 1]}]),
        on_the_call(args=[{"function": f"python:{code}"}]),
        on_the_call(args=[{"node": code}]),
        on_the_call(target="python:eval", args=[code]),
        on_the_call(target="python:torch.save", args=[1, str(marker)]),
        on_the_call(target="python:torch.from_file", args=[str(marker), True, 4]),
        on_the_call(target="ops:aten.from_file.default", args=[str(marker), True, 4]),
        on_the_call(target=None, shown=code),
        on_the_call(op="call_method", target=f"sin({code})#"),
        on_the_call(op="get_attr", target=f'a"+str({code})+"', args=[]),
        on_the_call(op="call_module", target="to_folder", args=[str(marker)]),
        lambda content: graphs(content)[-1]["signature"][0].append(f"z={code}"),
        lambda content: content["symbols"].update({code: {}}),
    ]


def test_nothing_in_a_file_is_run_as_code(path, tmp_path):
    marker, files = tmp_path / "marker", members(path)
    for edit in edits(marker):
        rewrite(path, edit, files)
        try:
            stage = wb.load(path)[-1]
        except wb.WorkbenchError:
            continue
        assert "cannot be computed here" in " ".join(stage.notes)
        with pytest.raises(wb.WorkbenchError):
            stage.value("tanh")
        with pytest.raises(NotTried):
            stage.graph_module(input=torch.ones(2, 3))
    assert not marker.exists()


def test_a_failed_save_leaves_the_old_file_and_no_other(lowering, path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(container.safetensors.torch, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lowering.save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


@pytest.mark.parametrize("name", [".", "missing/bug.wb", None])
def test_a_bad_place_to_save_is_refused(lowering, tmp_path, name):
    with pytest.raises(wb.WorkbenchError, match="help"):
        lowering.save(name and tmp_path / name)


def test_the_command_opens_a_page_in_the_browser(path, tmp_path, monkeypatch, capsys):
    opened, page = [], tmp_path / "my bug.html"
    monkeypatch.setattr("webbrowser.open", opened.append)
    assert main(["open", str(path), "--html", str(page)]) == 0
    assert opened == [page.as_uri()]
    assert "`wrong` breaks `tanh`" in capsys.readouterr().out
    assert "wrong" in page.read_text()
    assert main(["open", str(page)]) == 2
