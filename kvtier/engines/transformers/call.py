"""One call of `generate`, which is a turn for each row: restore, generate, save."""

import contextlib
import functools
import logging
from typing import Any, NamedTuple

import torch
from transformers import StoppingCriteriaList

from kvtier import Error, InvalidArgument, Overloaded, Restored, SessionNotFound, Unavailable
from kvtier.client.arguments import SaveOptions
from kvtier.client.connectors.outcomes import Outcome, taking_outcomes
from kvtier.engines.tool_calls import ToolCalls
from kvtier.engines.transformers import outcomes
from kvtier.engines.transformers.batch_cache import BatchCache
from kvtier.engines.transformers.geometry import ModelGeometry
from kvtier.engines.transformers.inputs.feed import MediaMismatch
from kvtier.engines.transformers.inputs.prompts import Prompt, split_prompts
from kvtier.engines.transformers.inputs.request import GenerateRequest
from kvtier.engines.transformers.inputs.stopping import RowEnds, beam_width
from kvtier.engines.transformers.turn_cache import Caches, TurnCache

log = logging.getLogger(__name__)

_PROBE_SECONDS = 1.0


class _Row(NamedTuple):
    prompt: Prompt
    turn: TurnCache
    restored: Restored
    outcome: Outcome


class Call:
    failure: Error | None = None
    """The last way in which kvtier failed during the call."""

    def __init__(
        self,
        request: GenerateRequest,
        geometry: ModelGeometry,
        timeout: float,
        tool_calls: ToolCalls | None,
    ) -> None:
        self._tool_calls = tool_calls
        self._request = request
        self._geometry = geometry
        self._timeout_seconds = timeout
        self._inputs = request.inputs
        # With no rows, `generate` computes the whole prompts, and only histories are saved.
        self._rows: list[_Row] = []
        self._widths: dict[int, int] = {}

    @property
    def restored(self) -> list[Restored]:
        width, padding = self._request.input_ids.shape[1], self._request.padding
        return [row.restored for row in self._rows] or [
            _computed(width - pad - 1) for pad in padding
        ]

    def outcomes(self, caches: Caches) -> list[Outcome]:
        """One for each row, once it is restored."""
        request, spec = self._request, caches.short.spec
        return [row.outcome for row in self._rows] or [
            outcomes.uncached(spec, session_id, request.input_ids.shape[1] - padding)
            for session_id, padding in zip(request.session_ids, request.padding, strict=True)
        ]

    def restore(self, caches: Caches, *, is_outage: bool) -> None:
        """Load or compute all but the last token of each row."""
        request = self._request
        if is_outage:
            self._probe(caches)
        if prompts := split_prompts(request):
            try:
                pairs = zip(request.session_ids, prompts.rows, strict=True)
                self._rows = [self._restore_row(caches, *pair) for pair in pairs]
            except MediaMismatch as error:
                log.warning("no KV is reused: the model refused a part of the media: %s", error)
            else:
                self._inputs = prompts.inputs

    def generate(self) -> Any:
        request, turns = self._request, [row.turn for row in self._rows]
        options = request.options | self._inputs
        batch = None
        if turns and request.is_batch:
            batch = BatchCache(turns, request.input_ids.shape[1], request.copies)
        if batch and request.has_beams:
            # Beams overwrite each other's KV, so each turn keeps that of its prompt alone.
            batch.finish()
        elif request.is_batch and not request.has_beams:
            ends = RowEnds(request, batch.take if batch else None)
            options["stopping_criteria"] = StoppingCriteriaList([*ends.for_generate, ends])
            self._widths = ends.widths
        if not turns:
            return request.model.generate(input_ids=request.input_ids, **options)
        if request.setting("prefill_chunk_size"):
            # One token is left, and older releases would compute the whole prompt again.
            options["prefill_chunk_size"] = None
        cache = batch or turns[0]
        output = request.model.generate(input_ids=request.input_ids, **options | cache.inputs)
        cache.finish()
        return output

    def save(self, caches: Caches, output: Any, began_at: float, *, has_kv: bool) -> None:
        request = self._request
        sequences = (output if isinstance(output, torch.Tensor) else output.sequences).cpu()
        for number, session_id in enumerate(request.session_ids):
            if isinstance(self.failure, Unavailable):
                return
            row = self._rows[number] if self._rows else None
            padded = sequences[number * request.replies, : self._widths.get(number)]
            if request.has_beams:
                padded = padded[: beam_width(request, padded.tolist())]
            reply, stop = padded[request.input_ids.shape[1] :].tolist(), request.stop_reason(padded)
            options: SaveOptions = {
                "media": row.prompt.media if row else [],
                "replace": True,
                "began_at": began_at,
                "output_tokens": len(reply),
                "stop": self._tool_calls.stop(stop, reply) if self._tool_calls else stop,
                "timeout": self._timeout_seconds,
            }
            turn = row.turn if row and has_kv else None
            if turn or session_id is not None:
                self._save_row(caches, session_id, padded[request.padding[number] :], turn, options)

    def _probe(self, caches: Caches) -> None:
        """A daemon that still hangs costs the call one short wait, and not two long ones."""
        request, seconds = self._request, min(self._timeout_seconds, _PROBE_SECONDS)
        try:
            caches.short.lookup([0], session_id=request.session_ids[0], timeout=seconds)
        except Error as error:
            self.failure = error.with_traceback(None)

    def _restore_row(self, caches: Caches, session_id: str | None, prompt: Prompt) -> _Row:
        tokens, step_tokens = prompt.tokens, self._request.setting("prefill_chunk_size")
        turn = TurnCache(self._geometry, prompt.feed, len(tokens), step_tokens)
        # `generate` needs a token to take logits from.
        limit = len(tokens) - 1
        if not isinstance(self.failure, Unavailable):
            try:
                seconds = self._timeout_seconds
                with taking_outcomes() as taken:
                    restored = turn.restore(
                        caches, session_id, tokens, limit, seconds, prompt.media
                    )
                return _Row(prompt, turn, restored, outcomes.as_used(taken[-1], restored))
            except InvalidArgument:
                raise
            except Error as error:
                self.failure = error.with_traceback(None)
        turn.recompute(limit)
        outcome = outcomes.in_outage(caches.short.spec, session_id, tokens, prompt.media)
        return _Row(prompt, turn, _computed(limit), outcome)

    def _save_row(
        self,
        caches: Caches,
        session_id: str | None,
        tokens: torch.Tensor,
        turn: TurnCache | None,
        options: SaveOptions,
    ) -> None:
        save = functools.partial(turn.save, caches) if turn else caches.short.save
        try:
            save(session_id, tokens, **options)
        except SessionNotFound:
            # It was deleted during the turn, and stays so.
            pass
        except Error as error:
            self.failure = error.with_traceback(None)
            if isinstance(error, Overloaded) and session_id is not None and turn:
                # There is no room for the history. A bare prefix needs none.
                with contextlib.suppress(Error):
                    save(None, tokens, media=options["media"], timeout=self._timeout_seconds)


def _computed(tokens: int) -> Restored:
    return Restored(ready=tokens, loaded=0, recomputed=tokens, by_tier={}, version=0)
