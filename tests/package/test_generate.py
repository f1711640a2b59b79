"""`metalrt generate`, on SmolLM2's trained weights, and its chat on a hybrid model."""

import io
import os
import pty
import re
import select
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from metalrt import models
from metalrt._cli import bench, main
from metalrt._cli.chat import Chat
from tests.models.checkpoints import SMOLLM2
from tests.models.checkpoints.reciter import write_reciter
from tests.models.text.support import template

COMMAND = (sys.executable, "-m", "metalrt", "generate", "--quantize=Q8_0")
FRANCE = "What is the capital of France?"
FERRY = "The ferry leaves the north pier at seven, calls at both islands, and is back before noon."
READY = r"\x1b\[\?2004h.*>"  # the line editor turns on bracketed paste, and shows its prompt
STORY = "Write a very long story about a lighthouse."


@pytest.fixture(scope="module")
def smol():
    return models.load(SMOLLM2, quantize="Q8_0")


@pytest.fixture(autouse=True)
def pipe(monkeypatch):
    """Sets the bytes on standard input, of which there are none at first."""

    def pipe(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))

    pipe(b"")
    return pipe


@pytest.fixture
def run(smol, monkeypatch, capsys):
    """Standard output and standard error of a run that succeeds."""
    monkeypatch.setattr(models, "load", lambda source, **_: smol)

    def run(*arguments):
        assert main(["generate", *arguments]) == 0
        return capsys.readouterr()

    return run


def test_it_answers_and_stops_by_itself(run):
    out, err = run(FRANCE)
    assert "Paris" in out and "<|" not in out and out.endswith(".\n")
    assert re.search(r"prompt: 37 tokens, \d+ tokens/s; answer: \d+ tokens, [\d.]+ tokens/s]$", err)


def test_no_think_says_when_it_can_do_nothing(run):
    assert "--no-think has no effect" in run(FRANCE, "--no-think", "--max-tokens=1").err


def test_the_prompt_can_come_on_standard_input(run, pipe):
    pipe(f"{FRANCE}\r\nSay.".encode("utf-8-sig"))
    piped, typed = run("--max-tokens=9"), run(f"{FRANCE}\nSay.", "--max-tokens=9")
    lengths = [re.search(r"prompt: (\d+)", x.err)[1] for x in (piped, typed)]
    assert piped.out == typed.out and lengths[0] == lengths[1]


def test_piped_text_comes_before_the_prompt(run, pipe):
    pipe(f"{FERRY}\n".encode())
    both = run("When does it leave?", "--max-tokens=9").out
    assert both == run(f"{FERRY}\n\nWhen does it leave?", "--max-tokens=9").out
    assert "ferry" in both


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_other_encodings_are_refused(pipe, capsys, encoding):
    pipe("café".encode(encoding))
    assert main(["generate", "Hi"]) == 1
    assert "not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("redirection", "words"),
    [("<&-", "the prompt is empty"), ("Hi >&-", "standard output is closed"), ("'' 2>&-", None)],
)
def test_closed_streams(redirection, words):
    command = f"{shlex.join(COMMAND)} </dev/null {redirection}"
    child = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (1, "")
    assert child.stderr == (f"metalrt: {words}\n" if words else "")


@pytest.mark.parametrize(
    ("error", "line"),
    [(MemoryError(), "out of memory"), (ValueError("a\x1b]0;title\a"), r"a\x1b]0;title\x07")],
)
def test_an_error_is_one_harmless_line(monkeypatch, capsys, error, line):
    monkeypatch.setattr(models, "load", mock.Mock(side_effect=error))
    assert main(["generate", "Hi"]) == 1
    assert capsys.readouterr().err == f"metalrt: {line}\n"


def test_the_usual_spellings_of_flags(monkeypatch):
    monkeypatch.setattr(bench, "bench", run := mock.Mock())
    for flags in (["x"], ["-m", "x"], ["--model=x"]):
        main(["bench", *flags, "--quantize=q8_0"])
        assert run.call_args.kwargs.items() >= {"source": "x", "quantize": "Q8_0"}.items()


def test_it_says_why_an_answer_was_cut(run):
    assert re.search(r"answer: 3 tokens.*\n.*--max-tokens 3]$", run(STORY, "--max-tokens=3").err)
    assert "context of 44 tokens ran out" in run(STORY, "--context=44").err


def test_the_flags_reach_the_model(run, smol):
    def text(*flags):
        return run(STORY, "--max-tokens=12", *flags).out[:-1]

    sampling = models.Sampling(temperature=1.0, top_k=50, repetition_penalty=1.2, seed=5)
    messages = [{"role": "system", "content": "Be odd."}, {"role": "user", "content": STORY}]
    expected = "".join(smol.generate(messages, max_tokens=12, sampling=sampling))
    flags = ("--top-k=50", "--repetition-penalty=1.2", "--system=Be odd.")
    assert text(*flags, "--seed=5") == expected != text(*flags, "--seed=6")


def test_drafts_change_no_text_and_are_reported(run):
    prompt = (f"Repeat this text exactly: {FERRY}", "--max-tokens=24")
    out, err = run(*prompt, "--draft=lookup")
    assert out == run(*prompt).out
    assert re.search(r"drafts: [1-9]\d* of \d+ accepted, [\d.]+ a round", err)


def test_a_model_without_a_template_continues_the_prompt(run, smol, monkeypatch):
    monkeypatch.setattr(smol.tokenizer, "chat_template", None)
    assert run("One, two, three,", "--max-tokens=3").out == " four, five\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Hi", "--max-tokens=0"], "must be a positive integer"),
        (["Why", "is"], "unrecognized arguments: is"),
        (["Hi", "\x1b[2J"], r"arguments: \x1b[2J"),
        (["Hi", "--top-p=2"], "top_p"),
        ([" "], "the prompt is empty"),
        (["Hi", "--model=./absent"], "absent: no such file"),
        (["Hi", f"--model={__file__}"], "not a GGUF file"),
        (["Hi", "--context=8"], "no room in a context of 8"),
        (["Hi", "--draft=./absent"], "absent: no such file"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, words):
    with pytest.raises(SystemExit) as ending:
        sys.exit(main(["generate", *arguments]))
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert ending.value.code and not out and line.startswith("metalrt") and words in line


def chat_of(model, context=256, max_tokens=6):
    def generate(turns):
        return model.generate(turns, max_tokens, models.Sampling(), context=context)

    return Chat(generate, lambda turns: len(model.tokenizer.chat(turns)), context, max_tokens)


@pytest.mark.parametrize(
    ("name", "cue", "written", "stop"),
    [
        ("Qwen3.5-4B", "<think>\n", "H\n</think>\n\nY", "<|im_end|>"),
        (
            "google-gemma-4-31B-it",
            "thought\n<channel|>",
            "<|channel>thought\nH<channel|>Y",
            "<turn|>",
        ),
        (
            "openai-gpt-oss-120b",
            "?<|end|><|start|>assistant",
            "<|channel|>analysis<|message|>H<|end|><|start|>assistant<|channel|>final<|message|>Y",
            "<|return|>",
        ),
    ],
    ids=["qwen", "gemma", "gpt-oss"],
)
def test_a_chat_keeps_reasoning_and_content_apart(tmp_path, capsys, name, cue, written, stop):
    model = models.load(write_reciter(tmp_path / "m", template(name), cue, written, [stop]))
    chat = chat_of(model, context=1024, max_tokens=32)
    chat.say("?")
    out, err = capsys.readouterr()
    assert out == "Y\n" and err.startswith("H\n\n[prompt")
    assert chat.turns[1] == {"role": "assistant", "content": "Y", "reasoning_content": "H"}
    # A program that keeps the text as it was written gets the same next prompt.
    question, raw = chat.turns[0], {"role": "assistant", "content": written}
    next_prompt = model.tokenizer.chat([*chat.turns, question])
    assert model.tokenizer.chat([question, raw, question]) == next_prompt


def test_a_chat_resumes_from_the_cache(smol, capsys):
    chat = chat_of(smol)
    chat.say(f"{FERRY} " * 4)
    prompt = int(re.search(r"prompt: (\d+)", capsys.readouterr().err)[1])
    chat.say("And of Italy?")
    assert int(re.search(r"\((\d+) cached\)", capsys.readouterr().err)[1]) > prompt - 64


def test_a_chat_outlasts_its_context_and_a_message_that_is_too_long(smol, capsys):
    chat = chat_of(smol, context=128)
    for _ in range(6):
        chat.say("More, please.")
    err = capsys.readouterr().err
    assert "earliest turns dropped" in err and "ran out" not in err
    before = chat.turns
    with pytest.raises(ValueError, match="no room in a context of 128"):
        chat.say("word " * 150)
    assert chat.turns == before


@pytest.mark.parametrize("terminal", [False, True])
def test_an_answer_cannot_drive_a_terminal(tmp_path, capsys, monkeypatch, terminal):
    source = template("Qwen-Qwen2.5-7B-Instruct")
    write_reciter(tmp_path / "m", source, "assistant\n", "\x1b[2J", ["<|im_end|>"])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert main(["generate", "-m", str(tmp_path / "m"), "?"]) == 0
    assert capsys.readouterr().out == ("\\x1b[2J\n" if terminal else "\x1b[2J\n")


def test_it_uses_only_public_calls():
    for name in ("generate", "answers", "chat"):
        source = Path(bench.__file__).with_name(f"{name}.py").read_text()
        assert not re.findall(r"(?<!self)(?<!metalrt)\._[a-z]\w*|metalrt\._(?!cli)", source)


def test_a_closed_pipe_ends_it_quietly():
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, STORY], **pipes) as child:
        assert child.stdout.read(1)
        child.stdout.close()
        assert b"Error" not in child.stderr.read()
    assert child.returncode == 141


def test_a_chat_on_a_terminal():
    ours, theirs = pty.openpty()
    # As the leader of a session, with this terminal, it gets the signal for Ctrl-C.
    # A suite that runs in the background would hand that signal down as ignored.
    start = "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    start += "os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    child = subprocess.Popen(
        [sys.executable, "-c", start, *COMMAND, "--max-tokens=200"],
        stdin=theirs,
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
    )

    def until(pattern, typed=""):
        os.write(ours, typed.encode())
        seen = ""
        while not re.search(pattern, seen, re.DOTALL):
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096).decode(errors="replace")
        return seen

    try:
        until(READY)
        until(r"lighthouse\..*\x1b\[\?2004l.*\w+ \w+ \w+", f"{STORY}\r")
        until(rf"\[interrupted].*{READY}", "\x03")
        assert "Paris" in until(rf"answer: .*{READY}", f"{FRANCE}\r")
        # Three lines are one turn: pasted with and without a terminal's marks, or with Alt-Enter.
        lines = ["Say", "the word", "hello."]
        message = {"role": "user", "content": "\n".join(lines)}
        length = len(models.load_tokenizer(SMOLLM2).chat([message]))
        plain = "\r".join(lines)
        for typed in (plain, f"\x1b[200~{plain}\x1b[201~", "\x1b\r".join(lines)):
            until(rf"/new.*{READY}", "/new\r")
            assert f"prompt: {length} tokens" in until(rf"answer: .*{READY}", f"{typed}\r")
        os.write(ours, b"\x04")
        until("\n")
        assert child.wait(120) == 0
    finally:
        child.kill()
        os.close(ours)
        os.close(theirs)
