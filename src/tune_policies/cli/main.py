"""The command line's output and exit status."""

import io
import logging
import os
import sys
from collections.abc import Sequence

from tune_policies.cli.parser import make_parser
from tune_policies.cli.terminal import Answer, show
from tune_policies.errors import NoCheckpointError
from tune_policies.text import cause, log, printable, redact

_FAILURE, _WRONG_USE, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if getattr(args, "mode", None) is not None and getattr(args, "metric", None) is None:
        args.parser.error("--mode needs --metric")
    if args.json and args.csv:
        args.parser.error("choose --json or --csv")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    try:
        answer = args.action(args)
        show(answer, as_json=args.json)
    # The reader has gone, as after `| head`. Python would raise the error again while exiting.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        explained = isinstance(error, NoCheckpointError | OSError | ValueError | ImportError)
        message = redact(str(error)) if explained else cause(error)
        print(f"tune-policies: {printable(message)}", file=sys.stderr)
        if args.json:
            show(Answer({"error": message}, []), as_json=True)
        return _WRONG_USE if type(error) is ValueError else _FAILURE
    return 0 if answer.ok else _FAILURE
