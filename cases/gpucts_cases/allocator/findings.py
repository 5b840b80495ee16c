"""What the survey tells the workers."""

OBSTACLE = "expandable_segments_obstacle"
"""The finding that says why calls with expandable segments cannot run on this host."""

NEIGHBOUR = "peer_card"
"""The finding that names a card which can reach this one's memory."""
