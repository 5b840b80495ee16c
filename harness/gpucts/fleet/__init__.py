"""Compares, merges and displays the reports of many runs. Nothing here touches a device or imports torch."""
