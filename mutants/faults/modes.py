"""Planted faults that show in only one mode. They are run against both igamma and segment_reduce."""

from planting import fault


def in_cases(words, profile="smoke"):
    return fault(cases=words, profile=profile, subsystem="(igamma or segment_reduce)")


def around(owner, name):
    """Replaces a function with the decorated one, which gets the real one first."""

    def install(broken):
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **named: broken(real, *arguments, **named))

    return install


def spoil_compiled(torch, applies, change):
    """Makes a compiled model return `change(outputs)`, if `applies` accepts its compile options."""

    @around(torch, "compile")
    def _(real, model, **options):
        compiled = real(model, **options)
        return (lambda *inputs: change(compiled(*inputs))) if applies(options) else compiled


@in_cases("mode.meta")
def meta_result_has_other_strides(torch):
    @around(torch, "segment_reduce")
    def _(real, data, *rest, **named):
        result = real(data, *rest, **named)
        return result.mT.contiguous().mT if data.is_meta and result.ndim > 1 else result


@in_cases("mode.fake")
def fake_result_is_not_promoted(torch):
    @around(torch, "igamma")
    def _(real, a, x, **named):
        result = real(a, x, **named)
        return result.float() if type(result).__name__ == "FakeTensor" else result


@in_cases("traced_refusal")
def meta_accepts_unequal_shapes(torch):
    @around(torch, "igamma")
    def _(real, a, x, **named):
        return torch.empty_like(a) if a.is_meta and a.shape != x.shape else real(a, x, **named)


@in_cases("mode.aot_eager")
def compile_falls_back_to_eager(torch):
    torch.compile = lambda model, **options: model


@in_cases("mode.aot_eager")
def compiled_backward_halves_the_gradient(torch):
    def change(outputs):
        if outputs[0].requires_grad:
            outputs[0].register_hook(lambda upstream: upstream / 2)
        return outputs

    spoil_compiled(torch, lambda options: True, change)


@in_cases("mode.dynamic")
def dynamic_shape_stays_that_of_the_first_call(torch):
    first = []

    def change(outputs):
        first.append(outputs[2])
        return *outputs[:2], first[0]

    spoil_compiled(torch, lambda options: options["dynamic"], change)


@in_cases("mode.inductor", "nightly")
def generated_kernel_skips_its_tail(torch):
    def change(outputs):
        outputs[1].view(-1)[outputs[1].numel() // 8 * 8 :] = 0
        return outputs

    spoil_compiled(
        torch, lambda options: "backend" not in options, lambda o: change((o[0], o[1].contiguous(), o[2]))
    )


@in_cases("mode.export")
def export_keeps_its_examples_as_constants(torch):
    @around(torch.export, "export")
    def _(real, model, examples, **options):
        exported = real(model, examples, **options)
        module = exported.module()
        exported.module = lambda: lambda *inputs: module(inputs[0] * 0 + examples[0].detach(), *inputs[1:])
        return exported


@fault(device="cuda", cases="mode.graph", subsystem="igamma")
def capture_keeps_the_warm_ups_argument(torch):
    kept = {}

    @around(torch, "igamma")
    def _(real, a, x, **named):
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            a = kept["a"]
        else:
            kept["a"] = a.detach().clone()
        return real(a, x, **named)


@fault(device="cuda", cases="mode.reduce_overhead", profile="nightly", subsystem="igamma")
def replay_is_not_given_its_inputs(torch):
    torch._foreach_copy_ = lambda targets, sources: None


@in_cases("mode.vmap")
def batch_on_the_last_axis_is_reversed(torch):
    @around(torch, "vmap")
    def _(real, function, axes):
        flipped = [0] if -1 in axes else []
        return lambda *batches: real(function, axes)(*batches).flip(flipped)


@in_cases("mode.grad")
def functional_gradient_in_float32(torch):
    @around(torch.func, "grad")
    def _(real, *arguments, **named):
        def rounded(*inputs):
            found, output = real(*arguments, **named)(*inputs)
            return [one.float().to(one.dtype) for one in found], output

        return rounded


@in_cases("mode.jacrev")
def jacobian_rows_rolled(torch):
    @around(torch.func, "jacrev")
    def _(real, *arguments, **named):
        def rolled(*inputs):
            found, output = real(*arguments, **named)(*inputs)
            return [one.roll(1, 0) for one in found], output

        return rolled


@in_cases("mode.autocast")
def autocast_narrows_the_arguments(torch):
    @around(torch, "igammac")
    def _(real, a, x, **named):
        narrow = torch.is_autocast_enabled("cpu") and a.dtype == x.dtype == torch.float32
        return real(a.bfloat16(), x.bfloat16(), **named).float() if narrow else real(a, x, **named)


@in_cases("mode.inference")
def inference_forgets_initial(torch):
    @around(torch, "segment_reduce")
    def _(real, *arguments, **named):
        return real(*arguments, **named | ({"initial": None} if torch.is_inference_mode_enabled() else {}))


@in_cases("mode.deterministic")
def deterministic_kernel_takes_sum_for_mean(torch):
    @around(torch, "segment_reduce")
    def _(real, data, reduce, **named):
        strict = torch.are_deterministic_algorithms_enabled()
        return real(data, "sum" if strict and reduce == "mean" else reduce, **named)


@in_cases("mode.changed_input")
def index_saved_without_its_version(torch):
    @around(torch, "segment_reduce")
    def _(real, *arguments, **named):
        index = {name: named[name].data for name in ("lengths", "offsets") if name in named}
        return real(*arguments, **named | index)


@in_cases("second_derivatives")
def gradient_is_cut_off_from_a(torch):
    @around(torch, "igamma")
    def _(real, a, x, **named):
        result = real(a, x, **named)
        if result.requires_grad and a.requires_grad:
            result.grad_fn.register_hook(lambda found, _: (None, found[1].detach() + 0 * a))
        return result


@in_cases("overlapping_out and not invalid")
def dense_overlap_is_written_row_by_row(torch):
    @around(torch, "igamma")
    def _(real, a, x, out=None):
        if out is None or a.shape != x.shape or out.ndim != 2:
            return real(a, x, out=out)
        for row in range(min(len(out), 1000)):
            out[row] = real(a[row], x[row])
        return real(a, x, out=out) if len(out) > 1000 else out


@in_cases("(mode.aot_eager or mode.vmap)")
def compile_and_vmap_always_raise(torch):
    def broken(*arguments, **named):
        raise RuntimeError("INTERNAL ASSERT FAILED, please report a bug to PyTorch")

    torch.compile = torch.vmap = broken


@in_cases("mode.meta")
def meta_kernels_are_lost(torch):
    for name in ("segment_reduce", "igamma", "igammac"):

        @around(torch, name)
        def _(real, first, *rest, **named):
            if first.is_meta:
                raise NotImplementedError("Could not run it with arguments from the 'Meta' backend")
            return real(first, *rest, **named)


@in_cases("special_pairs")
def copy_on_write_is_lost(torch):
    del torch._lazy_clone


def one_reduction_is_wrong_when_traced(reduction, index, mode):
    def plant(torch):
        real = torch.segment_reduce

        def broken(data, reduce, **named):
            result = real(data, reduce, **named)
            wrong = reduce == reduction and index in named and torch.compiler.is_compiling()
            return result * 1.25 if wrong else result

        torch.segment_reduce = broken

    return fault(cases=f"mode.{mode}", subsystem="segment_reduce")(plant)


compiled_min_by_offsets_is_wrong = one_reduction_is_wrong_when_traced("min", "offsets", "aot_eager")
compiled_prod_by_lengths_is_wrong = one_reduction_is_wrong_when_traced("prod", "lengths", "aot_eager")
dynamic_mean_by_offsets_is_wrong = one_reduction_is_wrong_when_traced("mean", "offsets", "dynamic")
exported_max_by_lengths_is_wrong = one_reduction_is_wrong_when_traced("max", "lengths", "export")
