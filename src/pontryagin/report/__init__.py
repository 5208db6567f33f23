"""Figures, drawn from plain records."""
