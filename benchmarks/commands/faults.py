"""Faults that the benchmark needs, planted as those in mutants/faults are."""

import os
import time

from planting import fault, wrap


def _in_max(spoil):
    def patch(torch):
        @wrap("segment_reduce", torch)
        def broken(real, data, reduce, **options):
            result = real(data, reduce, **options)
            return spoil(result) if reduce == "max" else result

    return fault()(patch)


@_in_max
def wrong(result):
    return result * 2


@_in_max
def crash(result):
    os.abort()


@_in_max
def hang(result):
    while True:
        time.sleep(3600)


@fault(after="gpucts.worker.serving")
def slow_gpu(serving):
    """The wait for the GPU after an input takes two seconds more, so a few cores can serve many GPUs."""

    @wrap("_synchronize", serving)
    def slowed(real, host):
        time.sleep(2)
        real(host)
