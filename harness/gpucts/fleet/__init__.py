"""The morning after a nightly: compare, merge and html. Nothing here touches a device or imports torch."""
