"""The command line."""

import argparse
import sys

from ddpsync.diagnosis.self_test import check

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m ddpsync")
    parser.add_argument(
        "command", choices=["check"], help="print what was built and run a self-test"
    )
    parser.parse_args()
    sys.exit(0 if check() else 1)
