"""Instruments for a trained or stalled network."""
