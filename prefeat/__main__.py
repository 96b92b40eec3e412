import sys

from prefeat.cli import main

if __name__ == "__main__":
    sys.exit(main())
