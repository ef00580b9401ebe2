"""Compiler options, workarounds and rewrites. None of them belongs to an algorithm."""
