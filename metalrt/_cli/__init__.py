"""The `metalrt` command. Each subcommand's module is imported only when it runs."""

import argparse
import dataclasses
import importlib
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import metalrt
from metalrt._cli.terminal import complain, open_streams, visible
from metalrt.models import Sampling


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {visible(message)}; see `{self.prog} --help`\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _add_count(command: argparse.ArgumentParser, flag: str, default: int, what: str) -> None:
    command.add_argument(
        flag, type=_count, default=default, metavar="N", help=f"{what}; default: {default}"
    )


def _add_quantize(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--quantize", type=str.upper, choices=("Q8_0", "Q4_0"), help="float weights, on loading"
    )


def _add_model(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "-m",
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        metavar="SOURCE",
        help="a folder, a GGUF file, a hub name, or hub/name:file.gguf; default: %(default)s",
    )
    _add_quantize(command)
    add("--draft", metavar="SOURCE", help="speculate with `lookup`, `mtp` or a DFlash checkpoint")


def _add_generate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("prompt", nargs="?", help="follows any text on standard input; with neither, a chat")
    _add_model(command)
    add("--system", metavar="TEXT", help="the system message")
    add("--no-think", action="store_true", help="ask a reasoning model to answer at once")
    add("--max-tokens", type=_count, metavar="N", help="of an answer; default: no limit")
    add("--context", type=_count, metavar="N", help="tokens; default: 8192 beyond the prompt")
    add = command.add_argument_group(
        "sampling",
        "The defaults are the model's own. A temperature of 0 always takes the likeliest token.",
        argument_default=argparse.SUPPRESS,
    ).add_argument
    for field in dataclasses.fields(Sampling):
        flag = f"--{field.name.replace('_', '-')}"
        if field.type == int | None:
            add(flag, type=int, metavar="N")
        elif field.type in (float, float | None):
            add(flag, type=float, metavar="X")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, got {text!r}")
    return int(text)


def _gigabytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d*\.?\d+) ?(GB?)?", text.upper())) or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be a number of gigabytes, got {text!r}")
    return round(float(match[1]) * 1e9)


def _add_serve(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    _add_model(command)
    add(
        "--host", default="127.0.0.1", help="any but the loopback needs a key; default: %(default)s"
    )
    add("--port", type=_port, default=8080, help="0 is any free one; default: %(default)s")
    add("--api-key", metavar="KEY", help="default: METALRT_API_KEY, or none")
    add("--sequences", type=_count, metavar="N", help="answers at once; default: 8, if they fit")
    add("--context", type=_count, metavar="N", help="default: the trained one, if it fits")
    add("--memory", type=_gigabytes, metavar="GB", help="for all caches; default: up to half of it")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="metalrt", description=metalrt.__doc__)
    parser.add_argument("--version", action="version", version=f"metalrt {metalrt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--device", choices=("metal", "cuda", "cpu"), help="default: the best")
        return command

    generate = add("generate", "answer a prompt, or chat")
    _add_generate(generate)
    _add_serve(add("serve", "serve a model through OpenAI's and Anthropic's APIs"))

    demo = add("demo", "decode through Qwen3.5-0.8B's shape with random weights, and check it")
    _add_count(demo, "--layers", 24, "of the model")
    _add_count(demo, "--prefill", 256, "tokens")
    _add_count(demo, "--decode", 128, "tokens")

    bench = add("bench", "measure a model's speed, and where the time goes")
    source = bench.add_mutually_exclusive_group().add_argument
    source("source", nargs="?", help="as --model of generate; default: the demo's")
    source("-m", "--model", metavar="SOURCE", help="the same")
    _add_quantize(bench)
    bench.add_argument("--json", action="store_true", help="print the report as JSON")
    _add_count(bench, "--prefill", 512, "tokens")
    _add_count(bench, "--decode", 128, "tokens")

    add("doctor", "compile every kernel, and check every op and a tiny model")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    name = options.pop("command")
    if name == "bench" and (model := options.pop("model")):
        options["source"] = model
    try:
        open_streams()
        passed = getattr(importlib.import_module(f"metalrt._cli.{name}"), name)(**options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (metalrt.MetalRTError, ValueError, OSError, ImportError, MemoryError) as error:
        complain(error)
        return 1
    return 0 if passed else 1
