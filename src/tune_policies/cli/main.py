"""The command line's arguments, output and exit status."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from tune_policies.cli import commands
from tune_policies.errors import NoCheckpointError
from tune_policies.records.plain import to_json
from tune_policies.text import cause, log, printable, redact

_FAILURE, _WRONG_USE, _INTERRUPTED = 1, 2, 130

_EPILOG = """\
examples:
  tune-policies best ~/ray_results/digits
  tune-policies fetch s3://models/digits ./model
  tune-policies prune ~/ray_results/old --metric loss --mode min --keep 3 --scope experiment

exit status: 0 for success, 1 for a finding or failure, 2 for wrong use."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(redact(message)))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, got {text!r}")
    return int(text)


def _place(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a path or URI, got nothing")
    return text


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        prog="tune-policies",
        description="See, fetch and thin out the checkpoints of a Ray Tune experiment.",
        epilog=_EPILOG,
        formatter_class=raw,
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(
        run: Callable[[argparse.Namespace], commands.Answer], purpose: str, *examples: str
    ) -> argparse.ArgumentParser:
        name = run.__name__
        epilog = "\n".join(["examples:", *(f"  tune-policies {name} {e}" for e in examples)])
        command = subparsers.add_parser(
            name, help=purpose, description=purpose, epilog=epilog, formatter_class=raw
        )
        command.set_defaults(run=run, metric=None, mode=None, parser=command)
        command.add_argument(
            "source",
            metavar="SOURCE",
            type=_place,
            help="the path or URI of an experiment, a trial or a mirror",
        )
        command.add_argument("--json", action="store_true", help="print JSON")
        if run is not commands.verify:
            command.add_argument("--metric", help="what to rank by, if not the run's own metric")
            command.add_argument(
                "--mode",
                choices=("max", "min"),
                help="which way is better; with --metric, needed for an experiment of Tune alone",
            )
        return command

    here, stock = "~/ray_results/digits", "~/ray_results/old --metric loss --mode min"
    add(commands.best, "show the best checkpoint", here, "s3://models/digits --json", stock)
    add(commands.ls, "list the kept checkpoints, and why each is kept", here, stock)
    add(
        commands.fetch, "download the best checkpoint and check it", "s3://models/digits ./model"
    ).add_argument("folder", metavar="FOLDER", type=_place, help="where the files go")
    add(
        commands.mirror, "publish the best checkpoint to a mirror", f"{here} s3://models/digits"
    ).add_argument("destination", metavar="DESTINATION", type=_place, help="a path or URI")
    add(commands.verify, "check every record and checksum", here)
    prune = add(
        commands.prune,
        "show, or delete, the checkpoints outside the top K",
        f"{here} --keep 1 --scope experiment",
        f"{stock} --keep 2 --scope trial --delete",
    )
    prune.add_argument("--keep", metavar="K", type=_positive, required=True, help="how many stay")
    prune.add_argument(
        "--scope",
        choices=("trial", "experiment"),
        default="trial",
        help="K of each trial (the default), or K in all",
    )
    prune.add_argument("--delete", action="store_true", help="delete; without it, only show")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.mode is not None and args.metric is None:
        args.parser.error("--mode needs --metric")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    try:
        answer = args.run(args)
        lines = [_json(answer.data)] if args.json else map(printable, answer.lines)
        print(*lines, sep="\n", flush=True)
    except BrokenPipeError:  # As after `| head`. Python would complain again while exiting.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        explained = isinstance(error, NoCheckpointError | OSError | ValueError | ImportError)
        message = redact(str(error)) if explained else cause(error)
        print(f"tune-policies: {printable(message)}", file=sys.stderr)
        if args.json:
            print(_json({"error": message}))
        return _WRONG_USE if type(error) is ValueError else _FAILURE
    return 0 if answer.ok else _FAILURE


def _json(data: object) -> str:
    return json.dumps(to_json(data), indent=2, allow_nan=False)
