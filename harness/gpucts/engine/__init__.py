"""Runs calls: the search, the pool of workers, the card's lock and the devices."""
