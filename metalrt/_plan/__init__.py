"""Turns the layouts and options of a call into a plan. Pure Python: it touches no device."""
