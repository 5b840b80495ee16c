"""Messages between a run and its workers."""

import pickle
import socket

import pytest

from gpucts.worker import wire


def test_a_message_leaves_what_follows_it_on_the_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        messages = [None, 7, {"array": bytearray(b"x" * 70_000), "more": [1.5]}]
        for message in messages:
            wire.send(theirs, message)
        theirs.sendall(b"rest")
        assert [wire.receive(ours) for _ in messages] == messages
        assert ours.recv(10) == b"rest"


@pytest.mark.parametrize("length", [0, 1, 5, 20, 40_000, -1])
@pytest.mark.parametrize("error", [EOFError, TimeoutError])
def test_a_message_that_is_cut_off_is_a_lost_or_hanging_worker(length, error):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(pickle.dumps([bytearray(70_000), "end"], protocol=5)[:length])
        ours.settimeout(0.05)
        if error is EOFError:
            theirs.close()
        with pytest.raises(error):
            wire.receive(ours)
