"""Raises what a signal handler would, at a chosen point."""

import sys

from kvtier.client.admission.tickets import Ticket


def interrupted(work, point, kind=KeyboardInterrupt):
    """Raises at one of the places where CPython runs handlers. Gives their count, and the error."""
    seen = 0

    def count(frame, event, _):
        nonlocal seen
        # Before the first line of `__enter__`, a ticket is as one that was never put in a `with`.
        if event == "c_return" or (
            event == "call" and frame.f_code is not Ticket.__enter__.__code__
        ):
            seen += 1
            if seen == point:
                raise kind

    try:
        sys.setprofile(count)
        work()
    except kind as error:
        return seen, error
    finally:
        sys.setprofile(None)
    return seen, None
