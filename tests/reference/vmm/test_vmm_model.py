"""The model and the contract, against sentences of cuda.h."""

import pytest

from gpucts_cases.kits.steps.step import runnable
from gpucts_cases.vmm.generate.builder import Builder
from gpucts_cases.vmm.generate.invalid_steps import MISUSE, MISUSE_OF_FDS, setup
from gpucts_cases.vmm.steps.contents import ExpectAccessDenied, Read, Write
from gpucts_cases.vmm.steps.handles import Create, Release, Retain
from gpucts_cases.vmm.steps.ranges import Map, SetAccess, Unmap
from gpucts_reference.vmm.contract import Kind
from gpucts_reference.vmm.model import Model


def kind_of(step):
    violation = step.violation(setup(sharing=True).model)
    return violation and violation.kind


@pytest.mark.parametrize("name", MISUSE | MISUSE_OF_FDS)
def test_each_listed_misuse_is_one(name):
    assert kind_of((MISUSE | MISUSE_OF_FDS)[name]) is Kind.MISUSE


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (Map(reservation="r0", at=6, chunks=2, handle="h3"), None),
        (SetAccess(reservation="r0", at=0, chunks=4, access="none"), None),
        (Read(reservation="r0", at=1, chunks=2, by="copy"), None),
        (Retain(reservation="r0", at=3.5, handle="new"), None),
        (Retain(reservation="r0", at=4, handle="new"), Kind.FORBIDDEN),
        (Read(reservation="r0", at=3, chunks=2, by="copy"), Kind.FORBIDDEN),
        (Write(reservation="r0", at=0, chunks=1, by="kernel", peer=True, pattern=1), Kind.FORBIDDEN),
        (Unmap(reservation="r0", at=0, chunks=4), Kind.UNSPECIFIED),
        (ExpectAccessDenied(reservation="r0", at=4, to="read"), None),
        (ExpectAccessDenied(reservation="r0", at=0, to="read"), Kind.MEANINGLESS),
    ],
)
def test_kinds_of_statement_are_kept_apart(last, kind):
    assert kind_of(last) is kind


@pytest.mark.parametrize(
    ("step", "can_run"),
    [
        (Release(handle="h1", process=1), True),
        (Release(handle="unknown", process=1), False),
        (Release(handle="h1", process=0), False),
        (Create(handle="h1", chunks=1, shareable=False, process=1), False),
        (Create(handle="h1", chunks=1, shareable=False, process=0), False),
    ],
)
def test_a_name_belongs_to_one_process(step, can_run):
    assert step.can_run(setup(sharing=True).model) is can_run


def test_a_remap_keeps_the_contents_but_not_the_access():
    s = Builder(first_pattern=10)
    handle = s.filled(r := s.reserve(4), 0, 2)
    s.unmap(r, 0)
    s.map(r, 1, handle)
    assert [s.model.reservations[r].pattern_at(chunk) for chunk in (1, 2)] == [10, 11]
    assert s.mapping(r, 1).access == ["none", "none"]


def test_aliases_share_contents_so_one_write_over_both_is_unspecified():
    s = Builder(first_pattern=10)
    handle = s.filled(r := s.reserve(2), 0)
    s.attach(r, 1, handle)
    s.write(r, 1)
    assert s.model.reservations[r].pattern_at(0) == 11
    both = Write(reservation="r0", at=0, chunks=2, by="copy", pattern=1)
    assert both.violation(s.model).kind is Kind.UNSPECIFIED


def test_an_fd_keeps_memory_alive_past_its_creator():
    s = Builder(first_pattern=10)
    fd = s.send(s.export(s.filled(s.reserve(1, process=1), 0, shareable=True)))
    s.exit()
    assert (list(s.model.reservations), list(s.model.handles), list(s.model.fds)) == ([], [], [fd])
    s.map(r := s.reserve(1), 0, s.import_(fd))
    assert s.model.reservations[r].pattern_at(0) == 10


def test_leaving_out_a_step_leaves_out_what_depended_on_it():
    s = Builder()
    s.filled(s.reserve(1), 0)
    without_create = [taken for taken in s.steps if taken.op != "create"]
    assert [taken.op for taken in runnable(without_create, Model())] == ["reserve"]
