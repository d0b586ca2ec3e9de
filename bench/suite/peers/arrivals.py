"""Serves the benchmark's arrivals: see `script` in peers_test.go."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

Mark = Callable[[str], None]


def serve(cycle: Callable[[Mark], None]) -> None:
    def one(number: str) -> None:
        def mark(event: str) -> None:
            os.write(1, f"{number} {event}\n".encode())

        try:
            cycle(mark)
            mark("done")
        except Exception as error:
            mark(repr(error)[:500].replace("\n", " "))

    with ThreadPoolExecutor(64) as threads:
        os.write(1, b"ready\n")
        for line in sys.stdin:
            threads.submit(one, line.strip())
