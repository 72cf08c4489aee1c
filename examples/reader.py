"""Load a mirror's best, and load it again whenever another is promoted. It starts no Ray.

    python examples/reader.py s3://your-bucket/digits --every 60

A server in another process can follow the same link, which `tune-policies fetch --atomic --every`
also keeps.
"""

import argparse
import time

import digits
import torch

from tune_policies import best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mirror")
    parser.add_argument("--link", default="model", help="the symbolic link to keep")
    parser.add_argument("--every", type=float, metavar="SECONDS", help="keep looking")
    args = parser.parse_args()

    loaded = None
    while True:
        saved = best(args.mirror)
        # Resolve the link once, and read every file from that folder.
        if (folder := saved.download(args.link, atomic=True).resolve()) != loaded:
            model = digits.convnet()
            model.load_state_dict(torch.load(folder / "model.pt", weights_only=True))
            loaded, again = folder, digits.accuracy(model, digits.load()[1])
            print(f"Recorded accuracy {saved.score:.4f}, scored again {again:.4f}, run {saved.run}")
        if args.every is None:
            return
        time.sleep(args.every)


if __name__ == "__main__":
    main()
