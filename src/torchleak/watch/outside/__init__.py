"""Follows processes that have no probe in them, by what the kernel and the driver tell."""
