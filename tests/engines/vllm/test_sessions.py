"""A request reaches no session but its own, and a history's fate costs no KV that it should not."""

import itertools
import subprocess
import sys

from kvtier.core.limits import check_name
from kvtier.engines.vllm.sessions import salt_prefix, stored_session_id


def test_no_two_pairs_of_id_and_salt_are_stored_under_one_id():
    salts = [None, "a", "b", "a/b", "\ud800"]
    ids = ["chat", "b/chat", "x" * 1024, "x" * 1023 + "y"]
    for _ in range(2):
        ids += [stored_session_id(*pair) for pair in itertools.product(ids, salts[1:])]
        ids += [salt_prefix("") + "chat"]
    pairs = set(itertools.product(ids, salts))
    stored = {check_name("id", stored_session_id(*pair)): pair for pair in pairs}
    assert len(stored) == len(pairs)
    assert all(name.startswith(salt_prefix(salt)) for name, (_, salt) in stored.items() if salt)
    assert stored_session_id("chat", None) == stored_session_id("chat", "") == "chat"
    # As `printf %s a | sha256sum` begins.
    assert stored_session_id("chat", "a") == "salt-ca978112ca1bbdcafac231b39a23dc4d/chat"


def test_a_gateway_needs_no_engine_to_name_a_session():
    script = (
        "import sys, kvtier.engines.vllm.sessions; assert not {'torch', 'vllm'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
