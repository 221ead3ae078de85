"""What a worker imports.

`client` and `cache` are the API, and `aio` is the same for asyncio. A call is checked in
`arguments`, runs in `transfer` or `admission`, and reaches the daemon through `connection`.
"""
