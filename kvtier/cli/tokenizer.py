"""Turns token ids into text, with a tokenizer that is already on this machine."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from kvtier.core.errors import Error

Decode = Callable[[Sequence[int]], str]
TokenizerFlag = Annotated[
    str | None,
    typer.Option(
        "--tokenizer",
        metavar="PATH",
        help="A tokenizer.json, its folder, or a model in the Hugging Face cache. "
        "By default, the one that the tokens were saved under.",
    ),
]
_FILE = "tokenizer.json"


class NoTokenizer(Error):
    pass


def find_decoder(given: str | None, saved_under: str) -> Decode:
    """Nothing is downloaded, and no code of a model is run: a worker chose `saved_under`."""
    try:
        import huggingface_hub
        import tokenizers
    except ImportError:
        raise NoTokenizer("install kvtier[text] to see tokens as text") from None
    name = saved_under if given is None else given
    try:
        path = Path(name) if given and Path(name).is_file() else Path(name, _FILE)
        if not path.is_file():
            path = Path(huggingface_hub.hf_hub_download(name, _FILE, local_files_only=True))
    except (OSError, ValueError):
        raise NoTokenizer(
            f"no {_FILE} of {name!r} is on this machine; name one with --tokenizer"
        ) from None
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # noqa: BLE001 - the library raises nothing narrower
        raise NoTokenizer(f"{str(path)!r} is no tokenizer: {error}") from None

    def decode(ids: Sequence[int]) -> str:
        # The library would drop an id that it does not know, and so hide a wrong tokenizer.
        runs = groupby(ids, lambda one: tokenizer.id_to_token(one) is not None)
        return "".join(
            tokenizer.decode(list(run), skip_special_tokens=False)
            if is_known
            else "".join(f"<id {one}>" for one in run)
            for is_known, run in runs
        )

    return decode


def optional_decoder(given: str | None, saved_under: str) -> tuple[Decode | None, str]:
    """With why there is none. Only one that was asked for must be there."""
    try:
        return find_decoder(given, saved_under), ""
    except NoTokenizer as error:
        if given is not None:
            raise
        return None, str(error)
