"""The page, as a user meets it in a browser."""

import json
import shutil

import pytest
from explained_models import HOSTILE, chain, hostile, looping, perceptron
from onnx_models import floats, model

import tensorkiln as tk
from tensorkiln.graph.printer import printable

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
STEPS_IN_TABLE = "rows => rows.map(row => Number(row.dataset.step))"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a model's report. The page must raise no error and ask for no other file."""
    page, complaints = browser.new_page(viewport={"width": 1300, "height": 900}), []
    path = tmp_path / "report.html"
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda it: it.url == path.as_uri() or complaints.append(it.url))

    def open_report(source, inputs=None):
        profile = tk.compile(source, threads=1).profile(inputs, seconds=0)
        path.write_text(profile.to_html(), encoding="utf-8")
        page.goto(path.as_uri())
        return page, profile

    yield open_report
    page.close()
    assert complaints == []


def listed(page):
    return page.eval_on_selector_all("#kernels tbody tr:visible", STEPS_IN_TABLE)


def test_the_page_shows_every_kernel_everywhere(opened):
    page, profile = opened(perceptron())
    slowest = max(profile.kernels, key=lambda it: it.seconds)
    for part in "#graph .kernel", "#timeline .mark", "#roofline .mark", "#kernels tbody tr":
        assert page.locator(part).count() == 3
    assert page.locator("#arena .mark").count() == len(json.loads(profile.to_json())["arena"])
    parts = page.locator("#graph [data-step='0'] .part tspan:first-child")
    assert parts.all_text_contents() == ["MatMul", "Add", "Relu"]
    assert page.get_attribute(f"#graph [data-step='{slowest.number}']", "data-heat") == "7"
    assert page.inner_text("#details h2") == f"Step {slowest.number}: {slowest.step.kind}"


def test_the_table_sorts_and_filters(opened):
    page, profile = opened(perceptron())
    assert listed(page) == [it.number for it in sorted(profile.kernels, key=lambda k: -k.seconds)]
    page.click("th[data-key=step]")
    assert listed(page) == [0, 1, 2]
    page.click("th[data-key=step]")
    assert listed(page) == [2, 1, 0]
    page.fill("#filter", "matmul SCORES")
    assert listed(page) == [1]
    assert page.locator("#graph .unmatched").count() == 2


def test_a_kernel_is_chosen_from_any_view(opened):
    page, _ = opened(perceptron())
    for step, selector in enumerate(["#graph .kernel", "#kernels tr", "#details .link"]):
        page.click(f"{selector}[data-step='{step}']")
        assert page.inner_text("#details h2").startswith(f"Step {step}:")
        assert page.get_attribute("#graph .chosen", "data-step") == str(step)
    assert "It is an output" in page.inner_text("#details")
    page.press("#graph", "ArrowUp")
    assert page.get_attribute("#kernels .chosen", "data-step") == "1"


def test_the_graph_is_dragged_zoomed_and_fitted(opened):
    page, _ = opened(perceptron())
    box = page.locator("#graph [data-step='1'] > rect").bounding_box
    start = box()
    page.mouse.move(start["x"] - 50, start["y"])
    page.mouse.down()
    page.mouse.move(start["x"] + 50, start["y"])
    page.mouse.up()
    assert box()["x"] == pytest.approx(start["x"] + 100, abs=1)
    page.click("#zoom-in")
    assert box()["width"] > 1.5 * start["width"]
    page.click("#zoom-fit")
    assert box() == pytest.approx(start)


def test_kernels_without_inputs_are_drawn_beside_their_layer(opened):
    layer = """a{0} = RandomNormal <shape = [8, 8]> () b{0} = RandomUniform <shape = [8, 8]> ()
        w{0} = MatMul (a{0}, b{0}) x{1} = MatMul (x{0}, w{0})"""
    layers = " ".join(layer.format(n, n + 1) for n in range(6))
    page, profile = opened(model(f"(float[8, 8] x0) => (x6) {{ {layers} }}"))
    tops = [it.bounding_box()["y"] for it in page.locator("#graph .kernel > rect").all()]
    assert len(tops) == len(profile.kernels)
    assert sum(top < min(tops) + 5 for top in tops) <= 4  # of the 12 that have no inputs


def test_loops_and_branches_are_outlined(opened):
    page, _ = opened(looping(), {"trips": 5})
    titles = page.locator("#graph .scope > text tspan:first-child").all_text_contents()
    assert titles == ["loop", "branch", "branch"]
    assert "did not run" in page.text_content("#graph .scope .scope [data-heat='']")


def test_names_stay_text(opened):
    page, _ = opened(hostile())
    assert page.evaluate("window.hacked") is None
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
    assert page.inner_text("h1") == printable(HOSTILE)
    assert printable(HOSTILE).rpartition("/")[2] in page.text_content("#details")
    assert "\x1b" not in page.content()


def test_a_line_of_source_is_quoted_once_and_whole(opened):
    @tk.jit
    def ratio(x):
        return tk.ops.exp(x) / tk.ops.tanh(x)

    page, _ = opened(ratio.graph(floats(4)))
    line, *operators = page.locator("#details li").all_inner_texts()
    assert line.endswith("`return tk.ops.exp(x) / tk.ops.tanh(x)`")
    assert [it.strip() for it in operators] == ["exp", "tanh", "divide"]


def test_a_program_of_no_kernels_has_a_page(opened):
    page, _ = opened(model("(float[0] x) => (y) { y = Neg (x) }"))
    assert listed(page) == []


def test_thousands_of_nodes_stay_usable(opened):
    """Only the rows and the labels that can be read are laid out."""
    page, profile = opened(chain(2100))
    assert page.locator("#graph .part").count() == 2100
    assert (len(listed(page)), page.locator("#graph .near").count()) == (200, 0)
    page.fill("#filter", "v1234")
    page.click("#kernels tbody tr")
    assert page.locator("#graph .chosen .part", has_text="v1234").locator("text").is_visible()
    assert 0 < page.locator("#graph .near").count() < 50
    page.fill("#filter", "")
    page.click("#more")
    assert len(listed(page)) == len(profile.kernels)
