"""What a prefiller tells its decoder, in the `kv_transfer_params` that a proxy passes on.

A proxy marks the prefiller's request with `do_remote_decode`, and gives the decoder the parameters
of its response. Those come from an HTTP body, so at worst they may cost their request a wait.

The response never has `do_remote_prefill`, or any other of NIXL's keys: vLLM's `MultiConnector`
fails on a key that two connectors return, and NIXL on a decoder would take the request for its own.
"""

import hashlib
import time
from typing import Any, NamedTuple

from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.identity import digest
from kvtier.engines.vllm.messages import TokenSequence

_KEY = "kvtier_handoff"
_OWNER_KEYS = ("session_id", "tenant", "user", "signature")
# The daemon asks for a snapshot this far before a prompt's end too, so one serves for both.
_SNAPSHOT_MARGIN_TOKENS = 16
_DECODER_SHARE = 0.04
_MAX_AGE_MILLISECONDS = 86_400_000


class Handoff(NamedTuple):
    tokens: int
    """How far the prefiller is saving KV."""
    has_session: bool
    prompt_tokens: int = 0
    proof: str = ""
    """Names the weights and the prompt of its KV, for a decoder that gets that by another way."""
    age_milliseconds: int = 0
    """How long ago the prefiller got the request. The two hosts' clocks need not agree."""


def _parameters(request: Any) -> dict[str, Any]:
    parameters = request.kv_transfer_params
    return parameters if isinstance(parameters, dict) else {}


def is_prefiller(request: Any) -> bool:
    return bool(_parameters(request).get("do_remote_decode"))


def expects_remote_prefill(request: Any) -> bool:
    """NIXL takes the mark off once it has begun its one load."""
    return bool(_parameters(request).get("do_remote_prefill"))


def read_handoff(request: Any) -> Handoff | None:
    fields = _parameters(request).get(_KEY)
    if not isinstance(fields, dict) or is_prefiller(request):
        return None
    kinds = Handoff.__annotations__.items()
    if not all(type(fields.get(name)) is kind for name, kind in kinds):
        return None
    return Handoff(*(fields[name] for name in Handoff._fields))


def bare_tokens(request: Any) -> int:
    """The length of the prompt that a decoder's prefiller has saved without a session, or 0."""
    handoff = read_handoff(request)
    if handoff is None or handoff.has_session:
        return 0
    return max(min(handoff.prompt_tokens, int(request.num_prompt_tokens)), 0)


def turn_began_at(request: Any) -> float:
    """A decoder's turn began on its prefiller, so a delete during the prefill outlasts it too."""
    age = handoff.age_milliseconds if (handoff := read_handoff(request)) else 0
    return float(request.arrival_time) - min(max(age, 0), _MAX_AGE_MILLISECONDS) / 1000


def response(request: Any, handoff: Handoff) -> dict[str, Any]:
    """A proxy replaces the client's parameters with these, so they repeat whose the request is."""
    parameters = _parameters(request)
    owner = {key: parameters[key] for key in _OWNER_KEYS if key in parameters}
    age = int(1000 * (time.time() - request.arrival_time))
    return owner | {_KEY: handoff._replace(age_milliseconds=age)._asdict()}


def handoff_position(prompt_tokens: int, geometry: KvCacheGeometry) -> int:
    """How far a prefiller saves a prompt. With recurrent state it pauses there, for a snapshot."""
    if geometry.state is None:
        end, unit = prompt_tokens - geometry.unsettled_tokens, geometry.block_tokens
    else:
        margin = min(_SNAPSHOT_MARGIN_TOKENS, int(_DECODER_SHARE * prompt_tokens))
        end = prompt_tokens - max(margin, geometry.unsettled_tokens + 2)
        unit = geometry.state.unit_tokens
    return max(end - end % unit, 0)


def proof_of(sequence: TokenSequence, prompt_tokens: int) -> str:
    """The adapter and the salt are among the media."""
    ids = hashlib.sha256(sequence.tokens[:prompt_tokens]).hexdigest()
    return digest(sequence.weights, sequence.tenant, sequence.media, ids)
