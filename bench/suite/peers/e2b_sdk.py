"""E2B's Python SDK on warmpool. Arguments: the subject, then the command."""

import sys

from arrivals import Mark, serve
from e2b import Sandbox


def cycle(mark: Mark) -> None:
    with Sandbox.create(metadata={"subject": sys.argv[1]}) as sandbox:
        mark("acquired")
        result = sandbox.commands.run(sys.argv[2])
        mark("ran")
    if not result.stdout:
        raise RuntimeError("the command printed nothing")


serve(cycle)
