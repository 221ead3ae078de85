"""The calls that ask about a prompt, and move nothing into the worker."""

from typing import TypeVar

from kvtier.client.connection.binding import Binding
from kvtier.core.prompt import Prompt
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb

Query = pb.LookupRequest | pb.PrefetchRequest | pb.PlanRestoreRequest
Answer = TypeVar("Answer", pb.LookupResponse, pb.PrefetchResponse, pb.PlanRestoreResponse)


def ask(
    binding: Binding,
    request: Query,
    answer: type[Answer],
    session_id: str | None,
    prompt: Prompt | None,
    deadline: Deadline,
) -> Answer:
    if not request.HasField("binding"):
        request.binding.CopyFrom(binding.message(deadline))
    if session_id is not None:
        request.session = session_id

    def attempt() -> Answer:
        if prompt is not None:
            known_as = binding.known_as(session_id)
            request.prompt.CopyFrom(binding.link.prompts.encode(known_as, prompt))
        return binding.link.channel.call(request, answer, deadline)

    response = binding.retrying(session_id, attempt)
    binding.note(response.epoch_retired)
    return response


def ask_plan(
    binding: Binding,
    session_id: str | None,
    prompt: Prompt | None,
    deadline: Deadline,
    start: int = 0,
    limit: int | None = None,
    *,
    loads_next: bool = False,
) -> pb.PlanRestoreResponse:
    """`limit` is for a model with recurrent state, whose hit can't be cut afterwards."""
    request = pb.PlanRestoreRequest(start=start, limit=limit)
    if binding.state_spec is not None:
        request.binding.CopyFrom(binding.state_message(deadline))
        if binding.spec.layers:
            request.parts.append(binding.message(deadline))
            request.loads_next = loads_next
    plan = ask(binding, request, pb.PlanRestoreResponse, session_id, prompt, deadline)
    block = binding.spec.block_tokens
    whole_blocks = {position - position % block for position in plan.snapshot_at}
    plan.snapshot_at[:] = sorted(position for position in whole_blocks if position > plan.stored)
    return plan
