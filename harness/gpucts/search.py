"""The sources of generated calls."""

from hypothesis.stateful import RuleBasedStateMachine
from hypothesis.strategies import SearchStrategy

from gpucts.host import Call


class Planner(RuleBasedStateMachine):
    """A state machine whose rules step a pure model and write down a call, which then runs as a whole."""

    def call(self) -> Call:
        raise NotImplementedError


Source = SearchStrategy[Call] | type[Planner]
