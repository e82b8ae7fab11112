import re
from pathlib import Path

import pytest

import srmc

pytestmark = pytest.mark.usefixtures("fast_compilation")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_the_code_in_a_page_runs_and_its_fits_are_clean(page):
    names = {"__name__": "page"}
    exec("\n".join(BLOCKS[page]), names)
    assert [fit.problems for fit in names.values() if isinstance(fit, srmc.Fit) and fit.problems] == []


def test_every_kind_of_problem_is_documented():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src/srmc/diagnostics").glob("*.py"))
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/problems.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(re.findall(r'Problem\(\s*"(\w+)"', source)) == set(documented)
