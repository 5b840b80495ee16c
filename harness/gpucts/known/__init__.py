"""Known defects: their entries, regions and ceilings."""
