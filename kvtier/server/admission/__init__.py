"""Admission, tenants and the ladder."""
