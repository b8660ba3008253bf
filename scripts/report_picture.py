"""Writes docs/report.png: the top of a model's report, as Chromium shows it."""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

import tensorkiln as tk

PICTURE = Path(__file__).parents[1] / "docs" / "report.png"
WINDOW = {"width": 1280, "height": 930}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="minilm.onnx, which benchmarks/models.py fetches")
    parser.add_argument("--step", type=int, default=6, help="the kernel to choose")
    arguments = parser.parse_args()
    profile = tk.compile(arguments.model).profile(seconds=2)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport=WINDOW)
        page.set_content(profile.to_html())
        page.click(f"#timeline [data-step='{arguments.step}']")
        page.click("#zoom-fit")
        page.mouse.move(0, 0)
        height = page.locator("#table-card").bounding_box()["y"]
        clip = {"x": 0, "y": 0, "width": WINDOW["width"], "height": height}
        page.screenshot(path=PICTURE, full_page=True, clip=clip)
    print(f"wrote {PICTURE}")


if __name__ == "__main__":
    main()
