"""The same as `fusedet train`. Try --help."""

import sys

from fusedet.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
