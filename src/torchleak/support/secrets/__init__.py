"""Finds secrets for `masking`. Every search takes time in proportion to the text."""
