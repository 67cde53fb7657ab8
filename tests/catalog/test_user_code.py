"""A user's file behaves as it does in Python, although only the part that its class needs is usually run."""

import subprocess
import sys

import pytest

from rsrepro.catalog.user_code import read_code
from rsrepro.models.isolation import PatchGuard, load_user_code

REGISTRY = "ALL = {}\ndef register(kind):\n    ALL[kind.name] = kind\n    return kind\n"
GATE = "class Gate:\n    name, value = 'gate', 1\n"


@pytest.mark.parametrize(
    ("top", "found"),
    [
        (GATE, "globals().get('Ga' + 'te', Fallback)"),
        (GATE, "eval('Gate')"),
        (f"import sys\n{GATE}", "getattr(sys.modules[__name__], 'Gate', Fallback)"),
        (f"import importlib\n{GATE}", "getattr(importlib.import_module(__name__), 'Gate', Fallback)"),
        (f"{GATE}ALL = vars()", "ALL.get('Gate', Fallback)"),
        ("class Base: pass\nclass Gate(Base): value = 1", "[*Base.__subclasses__(), Fallback][0]"),
        ("A = []\nclass B:\n    def __init_subclass__(c): A.append(c)\nclass G(B): value = 1", "[*A, Fallback][0]"),
        ("ALL = {}\nclass Gate:\n    ALL['gate'] = type('G', (), {'value': 1})", "ALL.get('gate', Fallback)"),
        ("from registry import ALL\nfrom gates import Gate", "ALL.get('gate', Fallback)"),
    ],
)
def test_a_class_that_is_found_without_its_name_is_run_and_counted(tmp_path, top, found):
    files = {
        "block.py": f"{top}\nclass Fallback: value = 0\ndef make(): return {found}.value\n",
        "registry.py": REGISTRY,
        "gates.py": f"from registry import register\n@register\n{GATE}",
    }
    identities = set()
    for value in (1, 2):
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace(" 1", f" {value}"), encoding="utf-8")
        command = [sys.executable, "-B", "-c", "import block; print(block.make())"]
        in_python = int(subprocess.check_output(command, cwd=tmp_path))
        code = read_code(tmp_path / "block.py", "make")
        assert load_user_code(code, PatchGuard())() == in_python == value
        identities.add(code.code_identity())
    assert len(identities) == 2


def test_ordinary_code_leaves_the_rest_of_its_file_out(tmp_path):
    (tmp_path / "block.py").write_text(
        "import logging, absent\nfrom torch import nn\nlog = logging.getLogger(__name__)\n"
        "class Other(absent.Base):\n    act = nn.SiLU()\n    def f(self): return globals()\n"
        "def make(m): return getattr(nn, 'ReLU'), vars(m), m.eval(), list(m.modules())"
    )
    code = read_code(tmp_path / "block.py", "make")
    assert not code.is_whole and callable(load_user_code(code, PatchGuard()))
