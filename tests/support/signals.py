"""What a real daemon's policy makes of each turn, and a tokenizer that has tool calls."""

import json
import sys
from typing import NamedTuple

from kvtier.policy.eviction.base import Use
from kvtier.policy.eviction.learned.features import NAMES, Return, describe
from tests.support.daemon import wait_until

_WATCHING = """
import json, sys
from kvtier.cli.serve import main
from kvtier.policy.eviction.learned.policy import LearnedPolicy

def used(self, chain, use, used=LearnedPolicy.used, path=sys.argv.pop(1)):
    used(self, chain, use)
    if use.is_save and not use.is_interim:
        with open(path, "a") as file:
            print(json.dumps([chain[-1].state.turn, *chain[-1].state.features]), file=file)

LearnedPolicy.used = used
main()
"""

# Qwen's format.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
)
MARKERS = ("<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>")


class Signals(NamedTuple):
    turn: int
    stop: int
    added: int


def expected(turn, stop, added_tokens=None):
    use = Use(0, True, 0, stop=stop)
    counts = dict.fromkeys(("forks", "turn", "own_tokens", "new_tokens", "passed_tokens"), 1)
    came = Return(describe(use, None, **counts, family=b""), 1, 0j, added_tokens)
    return _signals(turn, *describe(use, came, **counts, family=b""))


def _signals(turn, _kind, *values):
    return Signals(turn, values[NAMES.index("stop")], values[NAMES.index("added")])


def watch(daemon):
    """Starts it. The result waits for so many turns to have been saved, and gives their signals."""
    (file := daemon.folder / "signals").touch()
    daemon.command = [sys.executable, "-c", _WATCHING, file, "serve"]
    daemon.start(policy="learned")

    def turns(count):
        wait_until(lambda: file.read_text().count("\n") >= count)
        return [_signals(*json.loads(line)) for line in file.read_text().splitlines()]

    return turns


def byte_tokenizer(added=MARKERS, template=TEMPLATE):
    """The bytes have the ids below 256, and the added tokens those from there on."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
