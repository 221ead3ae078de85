"""Reports where each row's prompt came from. A turn may use less than its restore has loaded."""

from collections.abc import Sequence

import torch

from kvtier import Client, ModelSpec, Restored
from kvtier.client.arguments import MediaList, check_prompt
from kvtier.client.connectors.outcomes import Contact, KeyPart, Outcome, model_of, report_outcome

_DIGEST_CHARACTERS = 12


def as_used(outcome: Outcome, restored: Restored) -> Outcome:
    """Takes that of the row's restore."""
    if restored.loaded < (loaded := sum(outcome.tiers.values())):
        outcome.stored_tokens, outcome.is_declined = loaded, True
    outcome.tiers = dict(restored.by_tier)
    return outcome


def in_outage(
    spec: ModelSpec, session: str | None, tokens: torch.Tensor, media: MediaList
) -> Outcome:
    prompt = check_prompt(tokens, media or None)
    return Outcome(model_of(spec), session, len(prompt), lambda: prompt, Contact.OUTAGE)


def uncached(spec: ModelSpec, session: str | None, tokens: int) -> Outcome:
    note = "the model does not take this input in parts"
    return Outcome(model_of(spec), session, tokens, lambda: None, Contact.UNCACHED, note=note)


def report_outcomes(client: Client, outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        spec, parts, _ = model = outcome.model
        named = KeyPart("weights or settings", spec.revision[:_DIGEST_CHARACTERS], "revision")
        outcome.model = model._replace(key_parts=(*parts, named))
        report_outcome(client, outcome)
