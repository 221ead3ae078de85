"""Exports and imports of histories."""
