"""The worker process: construct one engine, then serve calls to its methods, as one line of JSON per call."""

import json
import os
import pkgutil
import sys


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # redirect the engine's stdout to its log
    engine = None
    for line in sys.stdin:
        name, arguments = json.loads(line)
        if engine is None:
            engine, result = pkgutil.resolve_name(name)(**arguments), None
        else:
            result = getattr(engine, name)(**arguments)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main()
