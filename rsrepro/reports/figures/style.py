"""Give all figures one look at the size of print, with fonts for any script."""

import textwrap
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

MAIN_FAMILY = "DejaVu Sans"

WIDTH_IN = 7.0
MAX_HEIGHT_IN = 8.5
DPI = 200

# Okabe and Ito's palette, which stays distinct under the common forms of colour blindness.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, YELLOW = "#E69F00", "#56B4E9", "#F0E442"
GREY = "#666666"
_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, GREY, "black")
_DASHES = ("--", "-", "-.", ":")
_MARKERS = "os^DvP*X<>"

SETTINGS: dict[str, Any] = {
    "text.parse_math": False,  # Names come from users, and may hold dollar signs.
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "grid.color": "#E0E0E0",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 4.5,
}


class Fonts(NamedTuple):
    families: tuple[str, ...]  # In the order in which they are tried.
    lacking: frozenset[str]  # Characters that no installed font has.


@cache
def fonts_for(text: str) -> Fonts:
    """Find installed fonts that together have every character of a text."""
    families = [MAIN_FAMILY]
    lacking = _absent_from(font_manager.findfont(MAIN_FAMILY), frozenset(filter(str.isprintable, text)))
    # Matplotlib's own list of fonts is never refreshed, and would miss one installed for the purpose.
    for path in sorted(font_manager.findSystemFonts(), key=_plainest_first) if lacking else ():
        with suppress(RuntimeError, OSError):  # A bitmap font, or an unreadable one.
            if (fewer := _absent_from(path, lacking)) != lacking:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                lacking = fewer
        if not lacking:
            break
    return Fonts(tuple(families), lacking)


def canvas(height_in: float, width_in: float = WIDTH_IN) -> Figure:
    """Make an empty figure, no higher than a page."""
    return Figure(figsize=(width_in, min(height_in, MAX_HEIGHT_IN)), layout="constrained")


def line_style(index: int) -> dict[str, Any]:
    """Return a series' colour and dashes. The dashes tell series apart when they are printed in grey."""
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def point_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)], "linestyle": "none"}


def wrapped(name: str, characters: int = 26) -> str:
    """Break a name of any length into at most three lines."""
    return textwrap.fill(name, characters, max_lines=3, placeholder="…")


def shortened(name: str, characters: int = 26) -> str:
    """Shorten a name to one line. Long names often differ only at their ends, so the middle goes."""
    half = characters // 2
    return name if len(name) <= characters else f"{name[:half]}…{name[1 - half :]}"


def row_font_size(rows: int, height_in: float) -> float:
    """Return the font size at which so many tick labels fit along an axis."""
    return min(7.0, 0.85 * 72 * height_in / rows)


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Add a legend below the figure, in as many columns as fit."""
    labels = [wrapped(label, 50) for label in labels]
    columns = max(1, int(figure.get_figwidth() * 15) // (8 + min(50, max(map(len, labels)))))
    # Matplotlib drops entries whose label begins with an underscore, so the texts are filled in afterwards.
    legend = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def plain_log_ticks(axis: Axis, span: float) -> None:
    """Label a logarithmic axis with ordinary numbers. Its ends differ by the factor `span`."""
    axis.set_major_locator(LogLocator(subs=(1,) if span > 300 else (1, 3) if span > 30 else (1, 2, 5)))
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(NullLocator())


def _absent_from(path: str, characters: frozenset[str]) -> frozenset[str]:
    font = font_manager.get_font(path)
    return frozenset(character for character in characters if not font.get_char_index(ord(character)))


def _plainest_first(path: str) -> tuple[bool, bool, bool, str]:
    name = path.lower()
    return "lastresort" in name, "sans" not in name, "regular" not in name, name
