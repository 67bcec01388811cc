"""The command line: `python -m fpmix doctor`."""

import argparse
import sys

from fpmix._setup.doctor import doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fpmix")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("doctor", help="print versions and back ends, and run a self-test")
    parser.parse_args()
    return 0 if doctor() else 1


if __name__ == "__main__":
    sys.exit(main())
