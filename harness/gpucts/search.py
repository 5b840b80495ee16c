"""The sources of generated calls."""

from hypothesis.stateful import RuleBasedStateMachine
from hypothesis.strategies import SearchStrategy

from gpucts.host import Call


class Planner(RuleBasedStateMachine):
    """A state machine that plans a sequence on a model, without a device. The sequence runs as one call."""

    def call(self) -> Call:
        """Returns the sequence that the rules have planned."""
        raise NotImplementedError


Source = SearchStrategy[Call] | type[Planner]
