"""Floating point: formulas that keep their digits, and the turn to float64."""
