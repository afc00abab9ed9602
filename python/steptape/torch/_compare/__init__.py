"""Decides whether two rerunnable runs compute the same mathematics. docs/compare.md has the method."""
