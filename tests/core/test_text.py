import os
import threading

import pytest

from kvtier.core.errors import InvalidArgument
from kvtier.core.text import decode_text, open_text
from kvtier.wire.security.credentials import _read_token

TEXT = "zoë 语 😀\nsecond\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_pipe_that_gives_a_byte_at_a_time_reads_as_a_file_does(encoding):
    data = TEXT.replace("\n", "\r\n").encode(encoding)
    out, into = os.pipe()
    with open(out, "rb") as pipe, open(into, "wb", buffering=0) as writer:
        writer.write(data[:1])
        assert pipe.peek(4) == data[:1]
        threading.Thread(target=lambda: (writer.write(data[1:]), writer.close())).start()
        assert open_text(pipe).read() == decode_text(data) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "shift-jis"])
def test_a_code_page_is_never_guessed(encoding):
    with pytest.raises(UnicodeError):
        decode_text("tenant §±".encode(encoding))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_workers_token_file_is_read_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "token").write_bytes(f"{'s' * 512}\r\n".encode(encoding))
    assert _read_token(path) == "s" * 512
    path.write_bytes("sécret".encode("cp1252"))
    with pytest.raises(InvalidArgument, match="not UTF-8"):
        _read_token(path)
