"""Keeps what a trial run is about to change, and puts it back afterwards.

It runs in the measured interpreter too, so it needs only Python 3.8 and the standard library.
"""
