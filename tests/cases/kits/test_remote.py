import os
import signal

import pytest

from gpucts.host import Host, Unsupported
from gpucts_cases.kits.worker.remote import Died, Fd, Remote


class Servant:
    def __init__(self, name, host):
        if name is None:
            raise Unsupported("no name")
        self.name, self.host = name, host

    def greet(self, greeting="hello"):
        return f"{greeting}, {self.name}", os.getpid()

    def divide(self, divisor):
        return 1 / divisor

    def write_to(self, fd):
        os.write(fd, self.name.encode())
        return Fd(os.open(__file__, os.O_RDONLY))

    def ask_a_third(self):
        third = Remote(self.host, Servant, "third")
        try:
            return third.greet()
        finally:
            third.kill()


@pytest.fixture
def second():
    yield (remote := Remote(Host("cpu"), Servant, "second"))
    remote.kill()


def test_methods_run_there_and_return_or_raise_here(second):
    with pytest.raises(ZeroDivisionError):
        second.divide(0)
    assert second.greet(greeting="hi") == ("hi, second", second.pid)
    text, pid = second.ask_a_third()
    assert text == "hello, third"
    assert pid not in (os.getpid(), second.pid)


def test_descriptors_travel_both_ways(second):
    reading, writing = os.pipe()
    theirs = second.write_to(Fd(writing))
    assert (os.read(reading, 99), os.read(theirs, 9)) == (b"second", b"import os")
    for fd in reading, writing, theirs:
        os.close(fd)


def test_a_death_is_told_from_an_error(second):
    os.kill(second.pid, signal.SIGKILL)
    with pytest.raises(Died, match="greet"):
        second.greet()


def test_an_error_in_the_constructor_comes_with_the_first_call():
    remote = Remote(Host("cpu"), Servant, None)
    with pytest.raises(Unsupported, match="no name"):
        remote.greet()
    remote.kill()
