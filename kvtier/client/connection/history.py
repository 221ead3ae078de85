"""Reads a session's history from the daemon."""

from kvtier.client.connection.binding import Binding
from kvtier.core.errors import Conflict
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.memory.media import pack_media
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb


def _tokenizer(binding: Binding) -> str:
    return binding.spec.tokenizer or binding.spec.name


def read_history(
    binding: Binding, session_id: str, deadline: Deadline
) -> tuple[pb.GetHistoryResponse, Prompt | None]:
    """There is no prompt if the history is in another tokenizer's ids."""
    binding.message(deadline)
    request = pb.GetHistoryRequest(
        session=session_id, tokenizer=_tokenizer(binding), tenant=binding.tenant
    )
    found = binding.link.channel.call(request, pb.GetHistoryResponse, deadline)
    if found.tokenizer != request.tokenizer:
        return found, None
    ids, media = found.prompt.ids, [(one.start, one.end, one.hash) for one in found.prompt.media]
    prompt = Prompt(ids, pack_media(media, len(ids) // TOKEN_BYTES))
    binding.link.prompts.learn(binding.known_as(session_id), found, prompt)
    return found, prompt


def read_prompt(binding: Binding, session_id: str, deadline: Deadline) -> tuple[Prompt, int]:
    """The history, and its version."""
    found, prompt = read_history(binding, session_id, deadline)
    if prompt is None:
        raise Conflict(
            f"session {session_id!r} has a history for the tokenizer {found.tokenizer!r}, "
            f"not {_tokenizer(binding)!r}"
        )
    return prompt, found.version
