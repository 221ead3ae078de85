"""Tokens and TLS files: read, checked, and read again when they are replaced."""
