"""The command line shows the compiler's progress, and does not count its time."""

import sys
import threading
import time
from unittest import mock

import metalrt
from metalrt._cli import answers, compiling


def test_an_answer_shows_the_compiler_and_leaves_its_time_out(gpu, monkeypatch, capsys):
    dev, now, shown = metalrt.Device(gpu.kind), [1.0], threading.Event()
    build = dev._registry._build

    def slow_build(kernel):
        assert shown.wait(60)
        now[0] += 100
        return build(kernel)

    def watch(text="", **options):
        print(text, **options)
        if "compiling" in text:
            shown.set()

    def tokens():
        for dtype in ("float32", "float16"):  # a copy and a cast, which are two kernels
            dev.zeros(4).astype(dtype).tolist()
            now[0] += 0.5
            answer.generated_tokens += 1
            yield "content", "a"

    answer = mock.MagicMock(prompt_tokens=10, cached_tokens=0, generated_tokens=0, progress=0)
    answer.stats.drafted, answer.parts.side_effect = 0, tokens
    monkeypatch.setattr(compiling, "_opened", {"new": dev})
    monkeypatch.setattr(dev._registry, "_build", slow_build)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(answers, "_PATIENCE", 0.01)
    monkeypatch.setattr(answers, "print", watch, raising=False)
    answers.show(answer, None)
    report = capsys.readouterr().err
    assert now[0] == 202 and "[compiling kernels: 0 of 1]" in report
    assert "\x1b[K[prompt: 10 tokens, 20 tokens/s; answer: 2 tokens, 2.0 tokens/s]" in report
