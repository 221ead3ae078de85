"""The tensors that kvtier is given for a layout, in the order that `LiveCache` keeps.

A model with windows has two forms. The short one has every layer as a run of tokens. The long one
has only the windows' last tokens, at the end of each snapshot.

The short form lasts up to six windows of length, and at least to 256 tokens, since it takes fewer
bytes than a session's snapshots would. The turn that passes that length drops the session's earlier
KV, also that of other models, and stores the long form under a second spec.
"""

from kvtier.engines.transformers.caches import streams
from kvtier.engines.transformers.caches.layout import CacheLayout, Run, TensorShape


def run_shapes(layout: CacheLayout, *, is_long: bool) -> list[tuple[Run, ...]]:
    pairs = [layer.pair for layer in layout.attention if not (is_long and layer.window)]
    return [*pairs, *((streams.run_of(stream),) for stream in layout.streams)]


def state_shapes(layout: CacheLayout, *, is_long: bool) -> list[TensorShape]:
    shapes = [*layout.state.values(), *layout.attributes.values()]
    shapes += [streams.carried_shape(one) for one in layout.streams if one.group_tokens > 1]
    if is_long:
        shapes += [
            TensorShape((1, side.heads, layer.window - 1, side.dim), side.dtype)
            for layer in layout.attention
            if layer.window
            for side in layer.pair
        ]
    return [TensorShape(shape or (1,), dtype) for shape, dtype in shapes]
