import re
import runpy
from pathlib import Path

import pytest

import jaxae

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = {
    path.name: re.findall(r"```python\n(.*?)```", text, re.S) for path, text in PAGES.items()
}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(monkeypatch, tmp_path, page):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in EXAMPLES[page]:
        if "from flax import nnx" in block:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(compile(block, page, "exec"), names)


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            page = (path.parent / target).resolve() if target else path
            assert page.exists(), (path.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", PAGES[page].lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_reference_is_whole_and_current():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    reference = runpy.run_path(str(ROOT / "docs/api.py"))["reference"]()
    assert reference == PAGES[ROOT / "docs/api.md"], "run python docs/api.py"
    assert set(jaxae.__all__) - set(re.findall(r"### (\w+)", reference)) == {"Stack"}
