import sys

import matplotlib
import pytest
from PIL import Image

from minigpt import MiniGPTError
from minigpt.plotting import escape_label, figure


def test_figure_saves_file_and_restores_rcparams(tmp_path):
    before = matplotlib.rcParams.copy()
    with figure(tmp_path / "new" / "plot.PNG", columns=2, size=(4, 2)) as (left, _):
        left.set_title(escape_label("$\\oops$\n"))
    with Image.open(tmp_path / "new" / "plot.PNG") as image:
        assert image.size == (480, 240)
    assert matplotlib.rcParams.copy() == before


def test_label_escapes_control_characters():
    assert escape_label("a\n\x1bé") == r"a\n\x1bé"


@pytest.mark.parametrize(
    ("name", "message"), [("plot.txt", "unsupported figure format in 'plot.txt'"), ("file/plot.png", "file")]
)
def test_figure_rejects_invalid_path(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(MiniGPTError, match=message), figure(tmp_path / name):
        pass


def test_missing_matplotlib_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(MiniGPTError, match=r"\.\[plots\]"), figure(tmp_path / "plot.png"):
        pass
