"""What subsystems share."""
