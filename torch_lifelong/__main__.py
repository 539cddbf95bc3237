"""``python -m torch_lifelong COMMAND``, which can also import modules from the working folder."""

import sys

from torch_lifelong.cli.main import COMMANDS, launch

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(f"usage: python -m torch_lifelong {{{','.join(COMMANDS)}}} [key=value ...]")
    launch(sys.argv.pop(1))
