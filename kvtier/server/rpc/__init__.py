"""The gRPC services of workers and operators, and the checks in front of them."""
