"""The Python blocks of the manual, and the example."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_a_page_runs(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    for block in blocks:
        names = {}
        exec(block, names)
        assert names["out"].shape == names["q"].shape and names["lse"].isfinite().all()


def test_the_example_checks_itself(capsys):
    runpy.run_path(str(ROOT / "examples/torch_attention.py"))
    assert capsys.readouterr().out.count("matches PyTorch") == 2
