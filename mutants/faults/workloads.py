"""Faults that only ordinary programs show. They need a GPU that runs kernels."""

from planting import fault, wrap


def in_workloads(cases):
    return fault(device="cuda", cases=cases, subsystem="allocator")


@in_workloads("workloads and observers")
def snapshot_draws_a_random_number(torch):
    """It tags the snapshot with an id from the GPU's generator."""

    @wrap("_snapshot", torch.cuda.memory)
    def _(real, *arguments, **named):
        torch.rand(1, device="cuda")
        return real(*arguments, **named)


@in_workloads("workloads and observers")
def profiler_switches_tf32_on(torch):
    """Only the results show it, and only those after it."""

    import torch.autograd.profiler_legacy

    @wrap("_enable_profiler_legacy", torch.autograd.profiler_legacy)
    def _(real, *arguments):
        torch.backends.cuda.matmul.allow_tf32 = not torch.backends.cuda.matmul.allow_tf32
        return real(*arguments)


@in_workloads("workloads and failures")
def failed_capture_leaves_a_block(torch):
    kept = []

    @wrap("__exit__", torch.cuda.graph)
    def _(real, context, kind, *rest):
        try:
            return real(context, kind, *rest)
        finally:
            if kind:
                kept.append(torch.empty(8, device="cuda"))


@in_workloads("workloads and failures")
def failed_storage_resize_frees_the_old_block(torch):
    """It frees first, to make room."""

    @wrap("resize_", torch.UntypedStorage)
    def _(real, storage, size):
        real(storage, 0)
        return real(storage, size)


@in_workloads("workloads and options")
def setting_an_option_changes_the_stream(torch):
    @wrap("_set_allocator_settings", torch.cuda.memory)
    def _(real, settings):
        real(settings)
        if "garbage" in settings and torch.cuda.is_initialized():
            torch.cuda.set_stream(torch.cuda.Stream())


@in_workloads("workloads and classic")
def workspaces_are_never_released(torch):
    torch._C._cuda_clearCublasWorkspaces = lambda: None


@in_workloads("workloads and classic")
def reserved_leaves_out_graphs(torch):
    def memory_reserved(device=None):
        segments = torch.cuda.memory._snapshot()["segments"]
        return sum(each["total_size"] for each in segments if not any(each["segment_pool_id"]))

    torch.cuda.memory_reserved = memory_reserved
