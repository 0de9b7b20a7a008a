"""The program that the keeper runs as a relay. Its one argument is the descriptor of its link."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # It must be this installation's code, even where the interpreter would find another `proxy`, or none.
    if (root := str(Path(__file__).parents[1])) not in sys.path:
        sys.path.insert(0, root)
    from proxy.serving import serve

    sys.exit(serve(int(sys.argv[1])))
