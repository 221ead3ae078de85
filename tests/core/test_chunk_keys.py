import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier import LayerGroup, ModelSpec
from kvtier.core.media import Media, check_media
from kvtier.core.namespace import Namespace, hash_fields
from kvtier.core.prompt import Prompt
from kvtier.core.snapshots import snapshot_key, split_spec

SPEC = ModelSpec("org/model", layers=32, kv_heads=8, head_dim=128, dtype="bfloat16", ranks=2)


def prompt_of(tokens, media=()):
    return Prompt(np.array(tokens, "<u4").tobytes(), check_media(media, len(tokens)))


def keys_of(prompt, chunk_tokens, root=bytes(32)):
    keys = []
    prompt.extend_keys(keys, root, chunk_tokens, len(prompt))
    return keys


def test_golden_keys():
    """A change here orphans all KV that users have stored."""
    root = Namespace("default", SPEC, 0).key
    first, second = keys_of(prompt_of(range(600)), 256, root)
    with_image = keys_of(prompt_of(range(600), [Media(300, 400, b"cat")]), 256, root)
    short = prompt_of(range(600)).key(second, 512, 600)
    assert with_image[0] == first
    assert [key.hex() for key in (root, first, second, with_image[1], short)] == [
        "5fac756ba85364d1ac00abe9b069220f1abc2bd28b6479e0a013c4906c347f48",
        "3c76c8b1a31311a3f24ade117e4a7202c8700f5a8ced54b2244a10c2dba1c233",
        "ecc466c8c46a8bd253159a2978db3af5cf137d6fa7d762bcd72ee36cb7f644ec",
        "5bc9ed3f8821907582979efb5f0bd5f043b869022baa1c82dc5147b5334f5dcd",
        "4cc120bc9fac68b9e3024ed69004ea75aa7a11581d57ab75f736521d8d3f412a",
    ]


def test_golden_keys_of_a_hybrid():
    halves = split_spec(dataclasses.replace(SPEC, state=[((4, 8), "float32"), ((), "int64")]))
    attention, state = (Namespace("default", spec, 0).key for spec in halves)
    snapshot = snapshot_key(keys_of(prompt_of(range(256)), 256, state)[0])
    assert [key.hex() for key in (attention, state, snapshot)] == [
        "bc26ddb19277a17d6eac1e1b3ce18596650df2d136031ff02f3220bb161b992b",
        "0c3666a7561ed677ee472b7cd16dbb8df609da9de56c321551e44d3e1dfb511c",
        "d2730546d3d8795984991e632d454635ae9729811d031b586b76742d736e6170",
    ]


def test_every_field_that_decides_kv_bytes_changes_the_namespace():
    changes = {
        "name": "org/other",
        "layers": 16,
        "kv_heads": 4,
        "head_dim": 64,
        "dtype": "float16",
        "revision": "x",
        "adapter": "x",
        "salt": "x",
        "layout": "x",
        "rank": 1,
        "ranks": 4,
        "groups": [LayerGroup(32, 8, 128, value_dim=64)],
        "block_tokens": 16,
        "chunk_tokens": 128,
        "lossy": "int8",
        "stripes": (16, 16),
        "state": [((4, 8), "float32")],
    }
    assert {field.name for field in dataclasses.fields(SPEC)} == {*changes, "tokenizer"}
    specs = [SPEC, *(dataclasses.replace(SPEC, **{key: to}) for key, to in changes.items())]
    specs.append(dataclasses.replace(SPEC, groups=[LayerGroup(32, 8, 128, block_bytes=4096)]))
    for state in ([((8, 4), "float32")], [((4, 8), "int32")], [((4,), "float32")] * 8):
        specs.append(dataclasses.replace(SPEC, state=state))
    namespaces = [Namespace("default", spec, 0) for spec in specs]
    namespaces += [Namespace("other", SPEC, 0), Namespace("default", SPEC, 1)]
    assert len({namespace.key for namespace in namespaces}) == len(namespaces)


def test_fields_that_join_to_the_same_bytes_hash_apart():
    lists = [
        [("x", "ab"), ("y", "c")],
        [("x", "a"), ("y", "bc")],
        [("x", "abyc")],
        [("xa", "b"), ("y", "c")],
        [("x", b"ab"), ("y", "c")],
        [("x", 0)],
        [("x", bytes(8))],
    ]
    assert len(set(map(hash_fields, lists))) == len(lists)


@st.composite
def prompts(draw):
    tokens = draw(st.lists(st.sampled_from([0, 0, 0, 0, 1, 2**24]), max_size=12))
    edges = sorted(draw(st.sets(st.integers(0, len(tokens)), max_size=4)))
    spans = zip(edges[::2], edges[1::2], strict=False)
    return tokens, [(start, end, draw(st.sampled_from([b"a", b"b"]))) for start, end in spans]


@settings(deadline=None, database=None, derandomize=True, max_examples=200)
@given(prompts(), prompts(), st.integers(1, 3))
def test_prompts_share_keys_exactly_as_far_as_they_agree(ours, theirs, chunk_tokens):
    def inputs(tokens, media):
        return [
            (token, [item for item in media if item[0] <= at < item[1]])
            for at, token in enumerate(tokens)
        ]

    same = [a == b for a, b in zip(inputs(*ours), inputs(*theirs), strict=False)]
    common = [*same, False].index(False)
    ours, theirs = prompt_of(*ours), prompt_of(*theirs)
    assert ours.common(theirs) == theirs.common(ours) == common
    shared = set(keys_of(ours, chunk_tokens)) & set(keys_of(theirs, chunk_tokens))
    assert len(shared) == common // chunk_tokens
