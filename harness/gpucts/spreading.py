"""Where pytest-xdist's defaults do not suit a fleet."""

from typing import Any

import pytest


def prepare(config: pytest.Config) -> None:
    option = config.option
    if getattr(option, "tx", None) and option.dist == "no":
        option.dist = "load"  # xdist would ignore --tx and run everything here
    if getattr(option, "maxschedchunk", 1) is None:
        option.maxschedchunk = 1  # cases come longest first, so a batch of them would be lopsided


def survive_lost_machines(config: pytest.Config) -> None:
    """xdist replaces a lost process, and ends the whole run if its machine no longer answers."""
    session: Any = config.pluginmanager.getplugin("dsession")
    if session is None:
        return
    replace = session._clone_node

    def replace_if_reachable(node: Any) -> None:
        try:
            replace(node)
        except (OSError, EOFError) as error:
            session.report_line(f"it cannot be replaced ({error}); going on without it")
            if all(other.shutting_down for other in session.sched.nodes):
                session.sched.pending.clear()  # nobody is left to run these: they stay "not run"

    session._clone_node = replace_if_reachable
