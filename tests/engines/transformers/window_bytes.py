"""What a conversation takes in kvtier and in the live cache, as a share of all its tokens' KV."""

from tests.engines.transformers.models import CACHE, extend, ids


def converse(chat, session, turn_tokens, turns):
    """Yields each turn's output."""
    tokens = ids(0)
    for _ in range(turns):
        prompt = extend(tokens, turn_tokens - 2)
        output = chat.generate(session, prompt, max_new_tokens=2, return_dict_in_generate=True)
        assert chat.restored.loaded == max(tokens.shape[1] - 1, 0)
        tokens = output.sequences
        yield output


def shares(daemon, session, output):
    layers = output[CACHE].layers
    token_bytes = sum(2 * layer.keys[0, :, 0].nbytes for layer in layers)
    every_token = token_bytes * (output.sequences.shape[1] - 1)
    live = sum(2 * layer.keys.untyped_storage().nbytes() for layer in layers)
    stored = sum(int(kv["size_bytes"]) for kv in daemon.show(session)["kv"])
    return stored / every_token, live / every_token
