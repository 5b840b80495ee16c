"""The `vmm` steps that a run checks in a second, beside the same driver calls in a bare loop."""

import argparse
import time
from contextlib import closing
from dataclasses import replace

from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers
from gpucts.engine.search import Search
from gpucts.engine.tester import Tester
from gpucts.tally import Tally
from gpucts_cases.kits.steps.lines import indented
from gpucts_cases.vmm.generate.machine import planner
from gpucts_cases.vmm.subsystem import SEQUENCE, SUBSYSTEM

SEQUENCES, RULES = 100, 25


def bare_loop(call, host):
    """Runs in a worker. Nothing is planned, inspected between steps or checked."""
    from gpucts_cases.vmm.worker.executor import VmmExecutor

    seconds = 0
    for sequence in call["sequences"]:
        with closing(VmmExecutor(sequence, host)) as executor:
            executor.run(["def steps():", *indented(executor.lines_of_a_pass(executor.steps)), "    pass"])
            started = time.perf_counter()
            executor.run(["steps()"])
            seconds += time.perf_counter() - started
    return {"seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    requests, sequences, tally = [Request.parse(parser.parse_args().device)], [], Tally()

    def noting(call, seen, verdict):
        sequences.append(call)
        SEQUENCE.judge(call, seen, verdict)

    with closing(Workers()) as workers:
        device = take_inventory(workers, requests, None).select(requests)[0]
        tester = Tester(workers, device, SUBSYSTEM, [], 60)
        stand_in = tester.support.stand_in
        search = Search(tester, replace(SEQUENCE, judge=noting), tally, 0)
        started = time.perf_counter()
        search.generate(planner(), SEQUENCES, RULES, seed=0)
        seconds = time.perf_counter() - started
        assert search.conclude() is None
        bare_seconds = tester.probe("vmm_steps:bare_loop", {"sequences": sequences})["seconds"]
    steps = tally.judged["steps"]
    print(device, f"on a stand-in: {stand_in}" if stand_in else "")
    print(f"steps a second: {steps / seconds:,.0f} checked, {steps / bare_seconds:,.0f} in a bare loop")
    print(f"a checked step takes {seconds / bare_seconds:.1f} times as long")


if __name__ == "__main__":
    main()
