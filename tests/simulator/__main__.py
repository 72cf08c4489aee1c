import argparse
import multiprocessing
import sys

from simulator.run import Failure, simulate


def outcome(seed):
    try:
        return simulate(seed).crashes, None
    except Failure as failure:
        return 0, str(failure)


def main():
    parser = argparse.ArgumentParser(prog="python -m simulator")
    parser.add_argument("first", type=int, help="the first seed, or the one to trace")
    parser.add_argument("last", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--crashes", type=int, default=0, help="fail if there are fewer")
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    if args.last is None:
        try:
            return print(*simulate(args.first).trace, sep="\n")
        except Failure as failure:
            print(*failure.trace, sep="\n", flush=True)
            raise
    crashes, failed = 0, 0
    with multiprocessing.Pool(args.processes) as pool:
        for count, failure in pool.imap(outcome, range(args.first, args.last), 50):
            crashes, failed = crashes + count, failed + bool(failure)
            if failure:
                print(failure, flush=True)
    print(f"{crashes} crashes\nseeds: {args.last - args.first - failed} passed, {failed} failed")
    return bool(failed) or crashes < args.crashes


if __name__ == "__main__":
    sys.exit(main())
