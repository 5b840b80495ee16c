"""Runs a command while another process takes most of GPU 0's memory."""

import argparse
import random
import subprocess
import sys
from contextlib import suppress

from gpucts_cases.driver import Driver, DriverError

GIB = 2**30
BLOCK = GIB // 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--leave", type=float, required=True, metavar="GIB", help="how much memory to leave free"
    )
    parser.add_argument(
        "--cycle", type=float, metavar="S", help="keep freeing and retaking it, at most S seconds apart"
    )
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    driver, blocks = Driver("cuda", "libcuda.so.1"), list[int]()

    def take() -> None:
        with suppress(DriverError):  # the command got there first
            while (spare := driver.memory_info()[0] - int(options.leave * GIB)) >= BLOCK:
                blocks.append(driver.malloc(max(BLOCK, spare // 2 // BLOCK * BLOCK)))

    if not options.cycle:
        take()
    with subprocess.Popen(options.command) as command:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return command.wait(options.cycle and random.uniform(0, options.cycle))
            if not blocks:
                take()
                continue
            while blocks:
                driver.free(blocks.pop())


if __name__ == "__main__":
    sys.exit(main())
