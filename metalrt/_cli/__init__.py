"""The `metalrt` command."""

import argparse
import sys
from collections.abc import Sequence

import metalrt
from metalrt._cli.demo import demo
from metalrt._cli.doctor import doctor


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="metalrt", description=metalrt.__doc__)
    parser.add_argument("--version", action="version", version=f"metalrt {metalrt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("demo", help="prefill and decode through Gated DeltaNet layers")
    run.add_argument("--layers", type=_count, default=24, help="default: %(default)s")
    run.add_argument("--prefill", type=_count, default=256, help="tokens; default: %(default)s")
    run.add_argument("--decode", type=_count, default=256, help="tokens; default: %(default)s")
    check = commands.add_parser("doctor", help="compile every kernel and check every op")
    for command in (run, check):
        command.add_argument("--device", choices=("metal", "cuda", "cpu"), help="default: the best")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            passed = doctor(options.device)
        else:
            dev = metalrt.device(options.device)
            passed = demo(dev, options.layers, options.prefill, options.decode)
    except (metalrt.MetalRTError, ValueError) as error:
        print(f"metalrt: {error}", file=sys.stderr)
        return 1
    return 0 if passed else 1
