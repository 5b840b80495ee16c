"""The kit, as its users meet it: the manual's example and a kernel of one's own, in real runs."""

import json
import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import mpmath
import numpy as np
import pytest

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/extending.md").read_text()
DIGAMMA = dict(re.findall(r"^`(\S+)`\n```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))

BLEND = {
    "blend/__init__.py": "",
    "blend/worker/__init__.py": "",
    "blend/worker/operator.py": """
        from gpucts_cases.kits.elementwise.worker.runner import Runner

        def kernel(u, v, w):
            if any(one.dtype.itemsize < 4 for one in (u, v, w)):
                raise TypeError("only float32 and float64")
            return u * v + w

        run = Runner({"y": {"function": kernel}}, arguments="uvw", differentiable="uv")
    """,
    "blend/subsystem.py": """
        from gpucts_cases.kits.elementwise.operator import Domain, Function, Operator
        from gpucts_cases.kits.elementwise.subsystem import subsystem

        derivatives = {"u": lambda u, v, w: v, "v": lambda u, v, w: u}
        BLEND = Operator(
            "blend",
            "blend.worker.operator:run",
            {"u": Domain(-100, 100), "v": Domain(2, 50), "w": Domain(-100, 0)},
            {"y": Function(lambda u, v, w: u * v + w, derivatives)},
            without=["special", "method", "in_place", "out"],
        )
        SUBSYSTEM = subsystem(BLEND)
    """,
    "blend/test_values.py": DIGAMMA["digamma/test_values.py"]
    .replace("digamma", "blend")
    .replace("DIGAMMA", "BLEND"),
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def run(folder, name, *options, fault=None):
    """The record of a run on the CPU. `fault` is the body of a function that patches `torch`."""
    environment = dict(os.environ)
    if fault:
        body = textwrap.indent(textwrap.dedent(fault), "    ")
        write(folder, {"fault.py": f"from planting import fault\n@fault()\ndef planted(torch):\n{body}\n"})
        paths = [str(ROOT / "mutants/site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {"GPUCTS_FAULT": f"{folder}/fault.py:planted", "PYTHONPATH": os.pathsep.join(paths)}
    command = [
        sys.executable,
        "-m",
        "gpucts",
        "run",
        "--device=cpu",
        f"--cases={name}",
        f"--subsystem={name}",
    ]
    done = subprocess.run([*command, *options], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == int(fault is not None), done.stdout + done.stderr
    return json.loads((folder / "reports/run-cpu.json").read_text())


def test_the_example_is_short():
    code = "".join(text for name, text in DIGAMMA.items() if name.endswith(".py"))
    assert len(code.splitlines()) <= 60


@np.errstate(divide="ignore")
def test_the_reference_of_the_example_is_right(tmp_path):
    write(tmp_path, DIGAMMA)
    reference = runpy.run_path(tmp_path / "digamma/reference.py")
    x = np.array([-999.25, -2.5, -1e-9, 1e-30, 0.3, 1, 7.5, 1e5, 1e30])
    for order, name in enumerate(["digamma", "trigamma"]):
        with mpmath.workdps(40):
            right = [float(mpmath.polygamma(order, point)) for point in x]
        np.testing.assert_allclose(reference[name](x.astype(np.longdouble)).astype(float), right, rtol=3e-16)


def test_the_example_is_green_on_stock_torch(tmp_path):
    write(tmp_path, DIGAMMA)
    record = run(
        tmp_path, "digamma", "--scale=0.05", "--require=digamma:copy-on-write", "--require=digamma:export"
    )
    others = {case["id"]: case["outcome"] for case in record["cases"] if case["outcome"] != "passed"}
    assert others == {
        **{
            f"digamma.known.{id}": "known"
            for id in re.findall('^id = "(.*)"', DIGAMMA["digamma/known.toml"], re.M)
        },
        **{
            f"digamma.mode.{mode}": "skipped"
            for mode in ("graph", "reduce_overhead", "inductor", "inductor_dynamic")
        },
        "digamma.past_32_bit_indices": "skipped",
    }
    assert all(record["regimes"]["digamma"].values())
    assert record["maps"]["digamma psi, float64"]["errors"]


WRAP = """
    real = torch.digamma
    def broken(x, out=None):
        right, result = real(x.detach()), real(x, out=out)
        result.data.copy_({})
        return result
    torch.digamma = broken
"""
WRAP_GRADIENT = """
    real = torch.digamma
    def broken(x):
        result = real(x)
        if result.requires_grad:
            result.grad_fn.register_hook(lambda found, upstream: ({},))
        return result
    torch.digamma = broken
"""


@pytest.mark.parametrize(
    ("case", "fault", "quantity"),
    [
        ("values.seams.float64", WRAP.format("right.where(x != 10, right * (1 + 1e-13))"), "psi"),
        ("special_pairs.float32", WRAP.format("right.where(x != 0, -torch.inf)"), "psi"),
        (
            "values.moderate.float64",
            WRAP_GRADIENT.format("found[0] * (1 + 2e-9 * (x > 2).double())"),
            "dpsi/dx",
        ),
        ("sizes.float32", WRAP.format("(x.data_ptr(), right)[1]"), "side effects"),
        ("form.in_place", "torch.Tensor.digamma_ = torch.Tensor.digamma", "side effects"),
    ],
    ids=["seam", "negative zero", "beyond the ceiling", "copy-on-write", "not in place"],
)
def test_a_planted_fault_is_red_and_shrinks(tmp_path, case, fault, quantity):
    write(tmp_path, DIGAMMA)
    (failed,) = run(tmp_path, "digamma", "-k", f"digamma.{case}", fault=fault)["cases"]
    assert failed["cause"] == f"values: wrong {quantity}"
    saved = tmp_path / "reports" / failed["reproducer"]
    assert len(json.loads(saved.read_text())["call"]["x"]["array"]) == 1
    if case.startswith("special"):
        script = subprocess.run([sys.executable, saved.with_suffix(".py")], capture_output=True, text=True)
        assert script.returncode == 0, script.stderr
        assert "torch.digamma(x)" in saved.with_suffix(".py").read_text()


def test_a_kernel_of_three_arguments_needs_only_its_function(tmp_path):
    write(tmp_path, BLEND)
    selection = "values.round_numbers or form or derivative or unequal or float16"
    record = run(tmp_path, "blend", "--scale=0.3", "-k", selection)
    outcomes = {case["id"]: case["outcome"] for case in record["cases"]}
    assert outcomes["blend.form.function"] == outcomes["blend.refused_or_right.derivative_in_w"] == "passed"
    assert outcomes["blend.rounded_once.float16"] == "skipped"
    assert "blend.form.out" not in outcomes
    assert {"blend d/du, float32", "blend d/dv, float32"} <= record["maps"].keys()


ATANH = {
    "atanh/__init__.py": "",
    "atanh/worker/__init__.py": "",
    "atanh/worker/operator.py": """
        from gpucts_cases.kits.elementwise.worker.runner import Runner, spellings

        run = Runner({"y": spellings("atanh")}, arguments="x", differentiable="x")
    """,
    "atanh/subsystem.py": """
        import numpy as np
        from gpucts_cases.kits.elementwise.operator import Domain, Function, Operator
        from gpucts_cases.kits.elementwise.subsystem import subsystem

        function = Function(np.arctanh, {"x": lambda x: 1 / (1 - x * x)})
        ATANH = Operator("atanh", "atanh.worker.operator:run", {"x": DOMAIN}, {"y": function}, ["special"])
        SUBSYSTEM = subsystem(ATANH)
    """,
    "atanh/test_values.py": BLEND["blend/test_values.py"].replace("blend", "atanh").replace("BLEND", "ATANH"),
}
SEVENFOLD_JVP = """
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda x: x.atanh())
        setup_context = staticmethod(lambda context, inputs, output: context.save_for_forward(*inputs))
        jvp = staticmethod(lambda context, tangent: 7 * tangent / (1 - context.saved_tensors[0] ** 2))

    torch.atanh = Wrong.apply
"""


@pytest.mark.parametrize("domain", ["Domain(-1, 1)", "Domain()", "Domain(0.01, 0.02)"])
def test_optional_features_are_checked_inside_the_domain(tmp_path, domain):
    write(tmp_path, {name: text.replace("DOMAIN", domain) for name, text in ATANH.items()})
    stock = run(tmp_path, "atanh", "-k", "refused_or_right")["cases"]
    assert all(case["outcome"] == "passed" and case["judged"]["elements"] >= 9 for case in stock)
    (wrong,) = run(tmp_path, "atanh", "-k", "forward_mode", fault=SEVENFOLD_JVP)["cases"]
    assert "result[" in wrong["message"]
