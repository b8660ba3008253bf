import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name):
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_image_filter_finds_edges():
    assert re.search(r"1920 x 1080: [1-9]\d+ pixels", output_of("image_filter.py"))


def test_the_classifier_learns_the_digits():
    assert float(re.search(r"held-out digits: (.*)%", output_of("digits.py"))[1]) > 95


def test_the_extension_is_short_and_its_back_end_is_used():
    assert "back end 'tables'" in output_of("extension.py")
    assert len((EXAMPLES / "extension.py").read_text().splitlines()) < 100
