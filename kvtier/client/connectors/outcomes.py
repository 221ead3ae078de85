"""For an engine, which knows better than its calls show what came of each request."""

from kvtier.client.client import Client
from kvtier.client.outcomes.outcome import Contact as Contact
from kvtier.client.outcomes.outcome import KeyPart as KeyPart
from kvtier.client.outcomes.outcome import Model as Model
from kvtier.client.outcomes.outcome import Outcome as Outcome
from kvtier.client.outcomes.restores import model_of as model_of
from kvtier.client.outcomes.restores import taking_outcomes as taking_outcomes


def report_outcome(client: Client, outcome: Outcome) -> None:
    """It never waits, and never raises."""
    client._link.outcomes.add(outcome)
