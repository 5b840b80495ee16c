"""The model and the contract, against sentences of cuda.h."""

import pytest

from gpucts_cases.vmm.generate.builder import Builder
from gpucts_cases.vmm.generate.last_steps import MISUSE, MISUSE_OF_FDS, after_setup, on_range, step
from gpucts_reference.vmm import Model
from gpucts_reference.vmm.contract import Kind, allowed_steps, objection


def kind_of(last):
    allowed_steps(after_setup(last, sharing=True)["steps"], model := Model())
    objected = objection(model, last)
    return objected and objected.kind


@pytest.mark.parametrize("name", MISUSE | MISUSE_OF_FDS)
def test_each_listed_misuse_is_one(name):
    assert kind_of((MISUSE | MISUSE_OF_FDS)[name]) is Kind.MISUSE


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (on_range("map", 6, 2, handle="h3"), None),
        (on_range("set_access", 0, 4, access="none"), None),
        (on_range("read", 1, 2, by="copy"), None),
        (step("retain", reservation="r0", at=3.5, handle="new"), None),
        (step("retain", reservation="r0", at=4, handle="new"), Kind.FORBIDDEN),
        (on_range("read", 3, 2, by="copy"), Kind.FORBIDDEN),
        (on_range("write", 0, 1, by="kernel", card=1, pattern=1), Kind.FORBIDDEN),
        (on_range("unmap", 0, 4), Kind.UNSPECIFIED),
        (step("release", handle="unknown"), Kind.MEANINGLESS),
        (step("release", handle="h1") | {"process": 0}, Kind.MEANINGLESS),
        (step("create", handle="h1", chunks=1, shareable=False), Kind.MEANINGLESS),
    ],
)
def test_kinds_of_statement_are_kept_apart(last, kind):
    assert kind_of(last) is kind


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
    both = on_range("write", 0, 2, by="copy", pattern=1) | {"process": 0}
    assert objection(s.model, both).kind is Kind.UNSPECIFIED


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
    without_create = [taken for taken in s.steps if taken["op"] != "create"]
    assert [taken["op"] for taken in allowed_steps(without_create)] == ["reserve"]
