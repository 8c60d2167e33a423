"""The same as `fusedet eval`. Try --help."""

import sys

from fusedet.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
