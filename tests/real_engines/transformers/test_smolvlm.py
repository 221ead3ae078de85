"""A real checkpoint, with its own processor."""

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.models import CACHE, WITH_LOGITS
from tests.engines.transformers.pictures import assert_same

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
REPLY = {"max_new_tokens": 6, "do_sample": False}


def say(role, text, colour=None):
    image = [{"type": "image", "image": Image.new("RGB", (512, 256), colour)}] if colour else []
    return {"role": role, "content": [*image, {"type": "text", "text": text}]}


def test_a_conversation_with_images_outlasts_the_daemon(make_daemon):
    torch.set_num_threads(1)
    model = AutoModelForImageTextToText.from_pretrained(NAME, dtype="float32")
    processor = AutoProcessor.from_pretrained(NAME, size={"longest_edge": 512})
    tiles = []
    model.model.connector.register_forward_hook(lambda _, given, __: tiles.append(len(given[0])))

    def encode(messages):
        return processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    daemon = make_daemon().start()
    messages = [say("user", "What colour is this? Answer in one word.", "red")]
    inputs = encode(messages)
    chat = SessionModel(model, daemon.client(), timeout=60)
    first = chat.generate("chat", **inputs, **REPLY)
    live = model.generate(**inputs, **REPLY, **WITH_LOGITS)
    assert first.tolist() == live.sequences.tolist()
    reply = processor.decode(first[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert "red" in reply.lower()

    daemon.restart()
    tiles.clear()
    chat = SessionModel(model, daemon.client(), timeout=60)
    messages += [say("assistant", reply.strip()), say("user", "Name a fruit of that colour.")]
    inputs = encode(messages)
    second = chat.generate("chat", **inputs, **REPLY, **WITH_LOGITS)
    assert (chat.restored.by_tier, tiles) == ({"disk": first.shape[1] - 1}, [])
    text = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    assert_same(second, model.generate(**text, **{CACHE: live[CACHE]}, **REPLY, **WITH_LOGITS))

    messages[-1] = say("user", "And what colour is this one? Answer in one word.", "blue")
    options = {"text": messages, "return_full_text": False}
    pipe = pipeline("image-text-to-text", model=chat, processor=processor)
    third = pipe(**options, generate_kwargs=REPLY | {"session_id": "chat"})
    assert (chat.restored.loaded >= first.shape[1], tiles) == (True, [1])
    assert third == pipeline("image-text-to-text", model=model, processor=processor)(
        **options, generate_kwargs=dict(REPLY)
    )
