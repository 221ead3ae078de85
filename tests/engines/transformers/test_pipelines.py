"""`transformers.pipeline` takes the wrapper for the model."""

import copy
import functools
import logging

import numpy as np
import pytest
from PIL import Image
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    LlavaProcessor,
    TextIteratorStreamer,
    pipeline,
)
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

import kvtier
from tests.engines.transformers import vision
from tests.engines.transformers.models import ids, tiny
from tests.manual.pages import blocks

GREEDY = {"max_new_tokens": 3, "do_sample": False}


def ask(*questions):
    return [[{"role": "user", "content": question}] for question in questions]


@pytest.fixture
def pipes(pretrained, wrap, caplog, monkeypatch):
    """One on the wrapper, and one on the model."""
    model, tokenizer = pretrained[0], copy.deepcopy(pretrained[1])
    tokenizer.pad_token_id = tokenizer.pad_token_id or 0
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    made = [
        pipeline("text-generation", model=one, tokenizer=tokenizer) for one in (wrap(model), model)
    ]
    assert "not supported" not in caplog.text
    return made


def test_a_conversation(pipes, session):
    ours, plain = pipes
    (messages,) = ask("Name a fruit.")
    reply = ours(messages, session_id=session, **GREEDY)
    assert reply == plain(messages, **GREEDY)
    prompt_tokens = ours.model.restored.ready + 1
    messages = reply[0]["generated_text"] + ask("And two?")[0]

    streamer = TextIteratorStreamer(ours.tokenizer, skip_prompt=True, skip_special_tokens=True)
    reply = ours(messages, session_id=session, streamer=streamer, **GREEDY)
    assert reply == plain(messages, **GREEDY)
    assert "".join(streamer) == reply[0]["generated_text"][-1]["content"]
    assert ours.model.restored.loaded >= prompt_tokens


def test_with_no_session_id_the_common_prefix_is_shared(pipes):
    ours, plain = pipes
    for question in ("Why?", "How?"):
        text = " ".join(map(str, range(120))) + question
        assert ours(text, **GREEDY) == plain(text, **GREEDY)
    assert ours.model.restored.loaded == 368


def test_batches(pipes, session):
    ours, plain = pipes
    chats = ask("Name a fruit.", "Why?", "Name a large nut.")
    names = [f"{session}/{number}" for number in range(3)]
    expected = plain(chats, **GREEDY)
    assert ours(chats, session_id=iter(names), batch_size=2, **GREEDY) == expected
    assert ours(chats, session_id=names, batch_size=3, **GREEDY) == expected
    assert [row.recomputed for row in ours.model.restored_rows] == [0, 0, 0]
    assert ours(chats, batch_size=2, **GREEDY) == expected
    with pytest.raises(kvtier.InvalidArgument, match=r"iter\(ids\)"):
        ours(chats, session_id=names, batch_size=2, **GREEDY)


def test_a_stop_string_ends_its_row_alone(pipes, session):
    ours, plain = pipes
    texts, options = ["One, two", "A far longer start"], GREEDY | {"max_new_tokens": 8}
    prompt = ours.tokenizer(texts[0], return_tensors="pt")
    reply = plain.model.generate(**prompt, **options)[0, prompt.input_ids.shape[1] :]
    stop = next(text for text in ours.tokenizer.convert_ids_to_tokens(reply) if text.isascii())
    options |= {"stop_strings": [stop], "tokenizer": ours.tokenizer}
    alone = plain.model.generate(**prompt, **options)[0].tolist()
    ours(texts, session_id=[session, None], batch_size=2, **options)
    assert ours.model.cache.history(session) == alone
    assert len(alone) < prompt.input_ids.shape[1] + 8


@pytest.fixture
def llava(chat_model):
    """A model and its processor."""
    model, tokenizer = vision.build("llava"), AutoTokenizer.from_pretrained(chat_model)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<image>"]})
    tokenizer.padding_side = "left"
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    return model, LlavaProcessor(
        CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=4,
        chat_template="{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
        "{{ part.text or '<image>' }}{% endfor %}{% endfor %}<assistant>",
    )


def question(seed):
    pixels = np.random.default_rng(seed).integers(0, 255, (20, 30, 3), dtype=np.uint8)
    content = [
        {"type": "image", "image": Image.fromarray(pixels)},
        {"type": "text", "text": "?"},
    ]
    return {"role": "user", "content": content}


def test_images(llava, wrap, session):
    model, processor = llava
    ours, plain = (
        pipeline("image-text-to-text", model=one, processor=processor)
        for one in (wrap(model), model)
    )

    def replies(pipe, chats, **options):
        found = pipe(
            text=chats, batch_size=2, return_full_text=False, generate_kwargs=GREEDY | options
        )
        return [reply[0]["generated_text"] for reply in found]

    for chats in ([[question(1)], [question(2)]], [[question(1), question(3)], [question(4)]]):
        names = [session, f"{session}/other"]
        assert replies(ours, chats, session_id=names) == replies(plain, chats)
    assert [row.loaded for row in ours.model.restored_rows] == [len("<user>?<") + 16, len("<user>")]
    assert replies(ours, chats) == replies(plain, chats)


@pytest.mark.parametrize("task", ["image-text-to-text", "any-to-any"])
def test_a_session_id_always_reaches_the_model(llava, wrap, session, task, monkeypatch):
    model, processor = llava
    # It asks for libraries that only video and audio need.
    monkeypatch.setattr("transformers.pipelines.any_to_any.requires_backends", lambda *_: None)
    chat, names = wrap(model), [f"{session}/{number}" for number in range(3)]
    make = functools.partial(pipeline, task, model=chat, processor=processor)
    options = {"text": [question(1)], "max_new_tokens": 1}
    make()(**options, session_id=names[0])
    make(session_id=names[1])(**options)
    make(generate_kwargs={"session_id": names[2]})(**options)
    assert [len(chat.cache.session(name).media) for name in names] == [1, 1, 1]


def test_a_setting_that_is_assigned_reaches_the_model(wrap):
    chat = wrap(tiny())
    chat.generation_config = GenerationConfig(max_new_tokens=2)
    assert chat.generate(None, ids(4)).shape == (1, 6)


def test_the_manuals_code(llava, chat_model, wrap):
    model, processor = llava
    chat, (_, batch, images, pipelines) = wrap(model), blocks("docs/transformers.md", "python")
    # A random model would also reply with placeholders.
    model.generation_config.update(suppress_tokens=[model.config.image_token_id])
    names = {"chat": chat, "processor": processor, "tokenizer": processor.tokenizer}
    exec(batch.replace("64", "2"), names := names | {"texts": ["One", "Two, three", "Four"]})
    assert chat.cache.history("bob") == names["output"][1].tolist()
    exec(images.replace("64", "2"), names := names | {"messages": [question(1)]})
    assert len(chat.cache.session("chat-42").media) == 1

    text, pictures = pipelines.split("\n\n")
    names |= {"SessionModel": wrap, "pipeline": functools.partial(pipeline, max_new_tokens=2)}
    exec(pictures, names := names | {"model": model})
    assert names["pipe"].model.restored.recomputed == 0
    tokenizer = AutoTokenizer.from_pretrained(chat_model, pad_token="!")
    names |= {"model": tiny(vocab_size=256), "tokenizer": tokenizer, "streamer": None}
    names |= {"messages": ask("Why?")[0], "conversations": ask("A", "Bc"), "ids": ["ann", "bob"]}
    exec(text, names)
    assert tokenizer.decode(names["pipe"].model.cache.history("bob")).startswith("<user>Bc")
