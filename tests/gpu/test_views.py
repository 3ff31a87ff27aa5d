"""The widget and the HTML file show values that live on the GPU."""

import base64
import gzip
import json
import re
import shutil

import pytest
import torch

import workbench as wb
from tests import models
from tests.gpu.subjects import moved
from tests.rewrites import aten, retarget

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz"),
]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def broken(request):
    pytest.importorskip("graphviz")
    wrong = retarget(aten.tanh.default, aten.sin.default)
    return wb.debug(*moved(models.mlp(), "cuda", request.param), [wrong])


def assert_shows_the_fault(ask):
    boxes = {box["id"]: box for box in ask("scene", stage=2, around="tanh")["boxes"]}
    assert boxes["tanh"]["fault"] == "error"
    assert ask("node", stage=2, name="tanh")["statistics"][0]["histogram"]


def test_the_widget_answers_in_plain_data(broken, monkeypatch):
    pytest.importorskip("anywidget")
    widget, replies = broken.widget, []
    monkeypatch.setattr(widget, "send", replies.append)

    def ask(kind, /, **parameters):
        message = {"kind": kind, "parameters": parameters, "revision": widget.overview["revision"]}
        widget._handle_custom_msg(message, [])  # As ipywidgets does for the browser.
        assert "error" not in replies[-1]
        return json.loads(json.dumps(replies[-1]["answer"], allow_nan=False))

    assert widget.overview["setting"].startswith("cuda:0")
    assert_shows_the_fault(ask)
    assert ask("table", stage=2)


def test_the_html_file_holds_the_same(broken, tmp_path):
    page = broken.to_html(tmp_path / "report.html").read_text(encoding="utf-8")
    packed = re.search(r'id="answers">([^<]*)<', page)[1]
    content = json.loads(gzip.decompress(base64.b64decode(packed)))

    def ask(kind, /, **parameters):
        key = json.dumps([kind, sorted(parameters.items())], separators=(",", ":"))
        return json.loads(content["answers"][content["index"][key]])

    assert_shows_the_fault(ask)
