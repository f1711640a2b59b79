"""`metalrt generate`, on SmolLM2's trained weights, and its chat on a hybrid model."""

import io
import os
import pty
import re
import select
import shlex
import subprocess
import sys
from unittest import mock

import pytest

from metalrt import models
from metalrt._cli import bench, main, shapes
from metalrt._cli.answers import Answerer
from metalrt._cli.chat import Chat
from metalrt.models._load import random_network
from tests.models.checkpoints import SMOLLM2
from tests.models.text.support import smol_folder, template

COMMAND = (sys.executable, "-m", "metalrt", "generate", "--quantize=Q8_0")
FRANCE = "What is the capital of France?"
FERRY = "The ferry leaves the north pier at seven, calls at both islands, and is back before noon."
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


def test_the_prompt_can_come_on_standard_input(run, pipe):
    pipe(FRANCE.encode("utf-8-sig"))
    assert run("--max-tokens=9").out == run(FRANCE, "--max-tokens=9").out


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


def chat_of(model, context=256, **variables):
    answerer = Answerer(model, model.tokenizer, models.Sampling(), context, 6, None, resumes=True)
    return Chat(answerer, [], variables)


def cached(err):
    found = re.search(r"\((\d+) cached\)", err)
    return int(found[1]) if found else 0


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = smol_folder(tmp_path_factory.mktemp("qwen"), chat_template=template("Qwen3.5-4B"))
    network = random_network({**shapes.TINY, "vocab_size": 49152}, format="F32")
    return models.Model(network, models.load_tokenizer(folder))


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_a_chat_resumes_from_before_the_thinking_that_qwen_drops(hybrid, capsys, variables):
    chat, messages, history = chat_of(hybrid, **variables), [], []
    for text in ("Hello", "And <|im_end|> then?", "Why?"):
        chat.say(text)
        out, err = capsys.readouterr()
        messages.append({"role": "user", "content": text})
        assert out == "".join(hybrid.generate(messages, max_tokens=6, **variables)) + "\n"
        assert cached(err) == len(history)
        history = hybrid.tokenizer.chat(messages, add_generation_prompt=False)
        messages.append({"role": "assistant", "content": out[:-1]})


def test_a_chat_keeps_the_answer_where_the_template_does(smol, capsys):
    chat = chat_of(smol)
    chat.say(FRANCE)
    chat.say("And of Italy?")
    assert cached(capsys.readouterr().err) == 37 + 6


def test_a_chat_outlasts_its_context_and_a_message_that_is_too_long(hybrid, capsys):
    chat = chat_of(hybrid, context=96)
    for _ in range(6):
        chat.say("More, please.")
    err = capsys.readouterr().err
    assert "earliest turns dropped" in err and "ran out" not in err
    with pytest.raises(ValueError, match="no room in a context of 96"):
        chat.say("word " * 100)
    chat.say("Hello")
    assert "answer: 6 tokens" in capsys.readouterr().err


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
    start = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    child = subprocess.Popen([sys.executable, "-c", start, *COMMAND], stdin=theirs)

    def until(pattern, typed=""):
        os.write(ours, typed.encode())
        seen = ""
        while not re.search(pattern, seen, re.DOTALL):
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096).decode(errors="replace")
        return seen

    try:
        until("\n.*> $")
        until(r"lighthouse\.\s.*\w+ \w+ \w+", f"{STORY}\n")
        until(r"\[interrupted].*> $", "\x03")
        assert "Paris" in until(r"cached\).*> $", f"{FRANCE}\n")
        os.write(ours, b"\x04")
        until("\n")
        assert child.wait(120) == 0
    finally:
        child.kill()
        os.close(ours)
        os.close(theirs)
