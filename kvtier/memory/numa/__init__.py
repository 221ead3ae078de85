"""NUMA nodes: which there are, how the host tier is split over them, and where a worker is.

The tier has a part on each node with CPUs, in proportion to the nodes' sizes. A worker's saves, and
the chunks that are loaded for it, go to the part on its GPU's node, or else its thread's, or else
the nearest. A worker on no one node gets the part with the most room. A chunk stays where it was
put. A full part evicts in the policy's usual order, but once a 32nd of the tier lies free on other
nodes, the chunk goes there. So even load stays local, and one busy node can use nearly all.

Where seccomp forbids mbind, as in Docker and Kubernetes by default, each part is placed by taking
it on its node's CPUs. The daemon then needs a CPU on every node, and can't tell if a part lies
elsewhere.
"""
