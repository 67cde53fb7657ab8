from functools import partial
from pathlib import Path

import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image

from rsrepro.reports.figures.draw import save_plot
from rsrepro.reports.figures.plots import dataset_plot
from rsrepro.reports.figures.style import MAIN_FAMILY, fonts_for
from rsrepro.reports.folder import ReportFolder


def save(folder, name="ship", count=7):
    plot = partial(dataset_plot, [name], {"Training": [count], "Validation": [3]}, None)
    return save_plot(plot, fonts_for(name), ReportFolder(folder), Path("plot"))


def test_a_plot_is_drawn_again_only_when_it_changed_or_a_file_is_gone(tmp_path, monkeypatch):
    pdf, png = save(tmp_path)
    first = pdf.read_bytes(), png.read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(Figure, "savefig")
        assert save(tmp_path) == [pdf, png]
    assert save(tmp_path, count=8)[0].read_bytes() != first[0]
    pdf.unlink()
    assert save(tmp_path, count=8)[0].exists()
    with rc_context({"text.usetex": True, "font.size": 30}):  # The user's own settings have no say.
        assert tuple(path.read_bytes() for path in save(tmp_path)) == first


def test_characters_that_no_font_has_are_reported():
    assert fonts_for("Öltank, резервуар\n") == ((MAIN_FAMILY,), set())
    assert fonts_for("ship\U00030edd\U00031340").lacking


def test_chinese_names_are_drawn_in_an_installed_font(tmp_path):
    if fonts_for("飞机油罐").lacking:
        pytest.skip("no Chinese font is installed")
    # Missing characters would all be the same box.
    first, second = (Image.open(save(tmp_path / name, name)[1]).tobytes() for name in ("飞机", "油罐"))
    assert first != second
