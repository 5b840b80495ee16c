"""A drafted issue is posted in public."""

import ast

import pytest

from gpucts.diagnosis import script
from gpucts.engine.results import Failure
from gpucts.host import Host
from gpucts.repro.migration import fields_in
from gpucts.repro.reproducer import Reproducer
from gpucts.subsystem import Property
from gpucts.triage import issue
from gpucts.verdict import Mismatch


def drafted(error="boom", output="", **host):
    """With a full script, which repeats the message."""
    message = f"op on cuda:0 (Card)\n  exception: RuntimeError: {error}\n  last output:\n"
    message += "".join(f"    {line}\n" for line in output.splitlines())
    checked, failure = Property("p", "gpucts.host:Host", print, str), Failure({}, "crash", [Mismatch("", "")])
    source = script.write(checked, failure, Host("cuda", **host), message)
    saved = Reproducer("op.a", "op", "p", "cuda:0", message, {}, True, {}, **fields_in(message))
    report = issue.render(saved, source, False, True)
    ast.parse(report.split("```python\n")[1].split("\n```")[0])
    return report


@pytest.mark.parametrize(
    ("text", "secrets"),
    [
        ("GET https://bob:hunter2@pkgs.acme.test/simple/ failed", "bob hunter2 acme"),
        ("no route to https://bob:p@ss/w0rd@github.com/acme-private/x?sig=s3cr3t", "bob w0rd acme s3cr3t"),
        ("s3://acme-models/run7/x.pt and file:///srv/acme/x", "acme run7"),
        ("connect to gpu-node-17.dc2.acme.com failed; gpu-node-17 is down", "gpu-node acme"),
        ("rendezvous at trainer03:29500 timed out", "trainer03"),
        ("trainer03:4242:4242 [0] NCCL WARN", "trainer03"),
        ("failed on host trainer03, hostname=login7", "trainer03 login7"),
        ("peer 10.12.0.7:443, fd00:ab::17 and 0c:42:a1:be:ef:01", "10.12 fd00 be:ef"),
        ("mail carol@acme.test, or ssh dave@bastion", "carol acme dave bastion"),
        ("HF_TOKEN=s3cr3t AWS_SECRET_ACCESS_KEY: wJalr --password hunter2", "s3cr3t wJalr hunter2"),
        ("{'api_key': 'two words'} Authorization: Bearer abc.def", "two words abc.def"),
        (f"used ghp_{'a1' * 18} and hf_{'Zq' * 17}", "a1a1 ZqZq"),
        ("boom\n  replay: gpucts replay reports/failures/rack7-cuda-0/op.a.json", "rack7"),
        ("GPU-8a1b2c3d-1111-2222-3333-444455556666 fell off", "8a1b2c3d"),
        ("LD_LIBRARY_PATH=/opt/acme/lib:/data/erin/lib and filer2:/export/frank/x", "acme erin filer2 frank"),
    ],
)
def test_no_secret_and_no_name_of_a_machine_or_person_is_kept(text, secrets):
    line = text.partition("\n")[0]
    report = drafted(text, f"RuntimeError: {line}", cannot={"big": line}, findings={"library": line})
    plain = drafted()
    assert [secret for secret in secrets.split() if report.count(secret) > plain.count(secret)] == []


def test_of_a_workers_output_only_errors_and_tracebacks_are_kept():
    kept = [
        "Fatal Python error: Segmentation fault",
        "terminate called after throwing an instance of 'c10::Error'",
        "  what():  CUDA error: an illegal memory access was encountered",
        "Loss.cu:250: kernel: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0` failed.",
        "Memory access fault by GPU node-2 (Agent handle: 0x55) on address 0x7f00. Reason: Page not present",
        "free(): invalid pointer",
    ]
    report = drafted(output="\n".join(["mounting zeus for project bluebird", "lease from hera", *kept]))
    assert [word for word in ("zeus", "bluebird", "hera") if word in report] == []
    assert all(line in report for line in [*kept, "(2 lines left out)"])


def test_what_a_maintainer_needs_is_kept():
    error = (
        'INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":2201 in at::native::add, Loss.cu:250, r0[0:2], '
        "cuda:0, torch.cuda.memory 2.12.0.dev20260411, host memory, x = 1.5e-10, r0[10:200] on host, "
        "see https://pytorch.org/docs/stable/notes/cuda.html#environment-variables"
    )
    assert error in drafted(error)


def test_a_traceback_keeps_its_frames_without_their_code():
    frames = [f'  File "/srv/ours/{name}.py", line 3, in f\n    log_in("hunter2")\n    ^^^' for name in "ab"]
    report = drafted(output="\n".join(frames))
    assert '      File "…/a.py", line 3, in f\n      File "…/b.py", line 3, in f\n`' in report
    assert "hunter2" not in report
