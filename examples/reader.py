"""Load a mirror's best, and load it again whenever another is promoted. It starts no Ray.

python examples/reader.py s3://your-bucket/digits --every 60
"""

import argparse
import time

import digits

from tune_policies import best
from tune_policies.integrations.torch import load_best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mirror")
    parser.add_argument("--every", type=float, metavar="SECONDS", help="keep looking")
    args = parser.parse_args()

    loaded = None
    while True:
        if (current := best(args.mirror)).path != loaded:
            model = digits.convnet()
            saved = load_best(current, model)
            loaded, again = saved.path, digits.accuracy(model, digits.load()[1])
            print(f"Recorded accuracy {saved.score:.4f}, scored again {again:.4f}, from {loaded}")
        if args.every is None:
            return
        time.sleep(args.every)


if __name__ == "__main__":
    main()
