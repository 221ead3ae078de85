"""Makes the manual's references from the code's own descriptions."""
