import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_vocabularies import byte_level, model_of, opening

TEXT, _ = model_of(byte_level())
SPEEDS = r"prompt: \d+ tokens, [\d,.]+ tokens/s; generation: [\d,]+ tokens, [\d,.]+ tokens/s\n"


@pytest.fixture
def decoder():
    decoder, patch = opening(byte_level(), context=100)
    with patch:
        yield decoder


@pytest.fixture
def pipe_in(tmp_path, monkeypatch):
    with open(tmp_path / "input", "w+") as file:
        monkeypatch.setattr(sys, "stdin", file)
        yield (tmp_path / "input").write_bytes


def script(*texts):
    return [token for text in texts for token in [*TEXT.encode(text), 2]]


def last_prompt(decoder):
    return TEXT.decode(decoder.prompts[-1]).split()


def test_generate_streams_the_answer_and_reports_its_speed(tensorkiln, decoder):
    decoder.script = script("é hello. More")
    status, out, err = tensorkiln("generate any hi --system Be --stop . --stop ! --top-k 1")
    assert (status, out) == (0, "é hello\n")
    assert re.fullmatch(SPEEDS, err)
    assert last_prompt(decoder) == ["system", "Be", "user", "hi", "assistant"]


def test_generate_can_continue_standard_input(tensorkiln, decoder, pipe_in):
    pipe_in("\ufeffé\r\nb".encode())
    assert tensorkiln("generate any - --no-template --max-tokens 1").status == 0
    assert TEXT.decode(decoder.fed) == "é\nb"


def test_an_answer_cannot_drive_the_terminal(tensorkiln, decoder):
    decoder.script = script("\x1b[2J\x9b\a\b\ra\r\n\t👨‍👩\xa0[b]\u202e\r")
    out = tensorkiln("generate any hi").out
    assert out == "\\x1b[2J\\x9b\\x07\\x08\\ra\r\n\t👨‍👩\xa0[b]\\u202e\r\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate missing.gguf hi --temperature -1", "temperature"),
        ("generate missing.gguf hi --system a --no-template", "--system"),
        ("generate missing.gguf hi", "missing.gguf"),
        ("chat model.onnx", "not a GGUF file"),
    ],
)
def test_bad_input_gives_one_message(tensorkiln, line, cause):
    status, out, err = tensorkiln(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_chat_reads_a_message_from_each_line(tensorkiln, decoder, pipe_in):
    pipe_in(b"forgotten\n/clear\none\r\n\n  \ntwo")
    decoder.script = script("no", "a", "b")
    assert tensorkiln("chat any --system Be")[:2] == (0, "no\na\nb\n")
    assert " ".join(last_prompt(decoder)) == "system Be user one assistant a user two assistant"


def test_chat_refuses_input_that_is_not_utf8(tensorkiln, decoder, pipe_in):
    pipe_in("hello\n".encode("utf-16"))
    status, out, err = tensorkiln("chat any")
    assert (status, out) == (1, "")
    assert "cannot read standard input" in err


def test_an_interrupted_answer_stays_in_the_chat(tensorkiln, decoder, pipe_in):
    pipe_in(b"unanswered\none\ntwo\n")
    decoder.script = [KeyboardInterrupt(), *TEXT.encode("ab"), KeyboardInterrupt(), *script("c")]
    assert tensorkiln("chat any")[:2] == (0, "\nab\nc\n")
    assert " ".join(last_prompt(decoder)) == "user one assistant ab user two assistant"


def test_a_full_context_loses_nothing(tensorkiln, decoder, pipe_in):
    pipe_in(b"one\n" + b"x" * 100 + b"\ntwo\n")
    decoder.script = script("a", "b" * 100)
    status, out, err = tensorkiln("chat any")
    assert status == 1
    assert re.fullmatch("a\nb+\n", out)
    assert re.search("error: .*context of 100\n.*chat is kept.*\nnotice: .*cut short", err)
    assert " ".join(last_prompt(decoder)) == "user one assistant a user two assistant"


ENDLESS = """
from tiny_vocabularies import byte_level, opening
from tensorkiln.cli import main
with opening(byte_level(), context=10**6)[1]:
    main()
"""


def start(*arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE):
    return subprocess.Popen(
        [sys.executable, "-c", ENDLESS, *arguments],
        cwd=Path(__file__).parents[1],
        stdin=stdin,
        stdout=stdout,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # it may be ignored here
    )


def test_ctrl_c_stops_generate():
    with start("generate", "any", "hi") as process:
        process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert process.returncode == 130
    assert re.fullmatch(SPEEDS, err.decode())


def test_a_closed_pipe_ends_it_quietly():
    with start("generate", "any", "hi") as process:
        process.stdout.read(20)
        process.stdout.close()
        assert process.stderr.read() == b""


def test_ctrl_c_stops_an_answer_and_ctrl_d_the_chat():
    keyboard, terminal = pty.openpty()
    with start("chat", "any", stdin=terminal) as process, open(keyboard, "wb", 0) as keys:
        os.close(terminal)
        keys.write(b"hi\n")
        process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        keys.write(b"\x04")
        _, err = process.communicate()
    assert process.returncode == 0
    assert b"tokens/s" in err
    assert b"Traceback" not in err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a disk that is always full")
def test_a_full_disk_gives_one_message():
    with open("/dev/full", "w") as full, start("generate", "any", "hi", stdout=full) as process:
        assert process.stderr.read() == b"error: cannot write: No space left on device\n"
    assert process.returncode == 1


def test_ctrl_c_during_the_imports_is_quiet():
    script = """
import sys
def interrupt(event, details):
    if event == "import" and details[0] == "numpy":
        raise KeyboardInterrupt
sys.addaudithook(interrupt)
from tensorkiln.cli import main
main()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (ended.returncode, ended.stderr) == (130, b"")
