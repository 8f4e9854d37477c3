"""The Python blocks of the manual, and the example."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_a_page_runs(page):
    blocks = blocks_of(page)
    assert blocks
    for block in blocks:
        names = {}
        exec(block, names)
        assert names["out"].shape == names["q"].shape and names["lse"].isfinite().all()


def test_the_example_checks_itself(capsys):
    runpy.run_path(str(ROOT / "examples/torch_attention.py"))
    assert capsys.readouterr().out.count("matches PyTorch") == 2


def test_the_adaptors_page_runs(python):
    """In a process of its own, since it changes PyTorch's settings. The block that downloads a model is left out."""
    blocks = [block for block in blocks_of("docs/pytorch.md") if "from_pretrained" not in block]
    assert len(blocks) >= 2
    assert python("\n".join([*blocks, "print(out.isfinite().all().item())"])) == "True\n"
