"""A fleet on a network of its own: hosts in namespaces, links that misbehave, and wrong clocks."""
