"""The manual: its code runs, its links lead somewhere, and it names all that is public."""

import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from gpus import found_gpu
from onnx_models import model

import tensorkiln as tk

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def code_of(page):
    """A block marked `py` is a fragment, which needs files or hardware that are not here."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def write_model(path):
    """What the pages call "model.onnx"."""
    text = """(float[batch, 3, 224, 224] image) => (float[batch, 3, 1, 1] scores) {
        means = GlobalAveragePool(image)
        scores = Softmax <axis = 1> (means)
    }"""
    onnx.save(model(text), path)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if code_of(page)])
def test_the_code_runs(name, tmp_path, request):
    if name == "gpus.md":
        found_gpu("opencl" if request.config.option.gpu == "opencl" else None)
    write_model(tmp_path / "model.onnx")
    script = tmp_path / "page.py"
    script.write_text(code_of(PAGES[name]))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    if "LocalEntryNotFoundError" in done.stderr:
        pytest.skip("the page's model is not in the download cache, and the hub cannot be reached")
    assert done.returncode == 0, done.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


@pytest.mark.parametrize("name", ["architecture.md", "CONTRIBUTING.md"])
def test_the_source_files_that_are_named_exist(name):
    source = [f"/{it.relative_to(ROOT).as_posix()}/" for it in (ROOT / "src").rglob("*")]
    for path in re.findall(r"`([\w/]+(?:\.py|/))`", PAGES[name].read_text()):
        is_in_source = any(it.endswith(f"/{path.rstrip('/')}/") for it in source)
        assert is_in_source or (ROOT / path).exists(), path


def test_every_public_name_is_listed():
    for names, page in (tk.__all__, "api.md"), (tk.ops.__all__, "python.md"):
        shown = set(re.findall(r"`(?:tk\.)?(\w+)", PAGES[page].read_text()))
        assert set(names) <= shown
