"""Sees where each row of a batch ends, which padding in the output does not tell."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    EosTokenCriteria,
    StoppingCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)

from kvtier.engines.transformers.inputs.request import GenerateRequest


class RowEnds(StoppingCriteria):
    """Calls `on_end(row)` at the step where a row ends, before the model is fed its padding.

    `generate` shows no criterion what the others found. So this one runs the caller's, which may
    count their calls, in its place, and a second copy of those that `generate` adds.
    """

    def __init__(self, request: GenerateRequest, on_end: Callable[[int], None] | None) -> None:
        given = list(request.options.get("stopping_criteria") or ())
        self._criteria = StoppingCriteriaList(given)
        self._copies = request.copies
        self._on_end = on_end
        kinds = {type(criterion) for criterion in given}
        ends, strings = request.end_tokens, request.setting("stop_strings")
        if ends and EosTokenCriteria not in kinds:
            self._criteria.append(EosTokenCriteria(ends))
        tokenizer = request.options.get("tokenizer")
        if strings is not None and tokenizer is not None and StopStringCriteria not in kinds:
            self._criteria.append(StopStringCriteria(tokenizer, strings))
        self.widths: dict[int, int] = {}
        """The columns of the output that belong to each row that has ended."""
        # transformers' own keep no count, and `generate` looks for them by their class.
        self.for_generate = [
            one for one in given if type(one).__module__ == StoppingCriteria.__module__
        ]

    def __call__(self, input_ids: torch.LongTensor, scores: Any, **options: Any) -> Any:
        ended = self._criteria(input_ids, scores, **options)
        for row in ended[:: self._copies].nonzero().flatten().tolist():
            if row not in self.widths:
                self.widths[row] = input_ids.shape[1]
                if self._on_end:
                    self._on_end(row)
        return ended


def beam_width(request: GenerateRequest, sequence: list[int]) -> int:
    """The columns that belong to a beam. Beams change rows, so only its tokens can tell."""
    width = request.input_ids.shape[1]
    for column in range(width, len(sequence)):
        if sequence[column] in request.end_tokens:
            return column + 1
    end = len(sequence)
    # With no end token to fill with, beam search takes -1.
    while end > width and sequence[end - 1] in (request.filler, -1):
        end -= 1
    return end
