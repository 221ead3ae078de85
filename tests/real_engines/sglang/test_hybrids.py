"""Each family that keeps more than attention's KV, as a tiny random model in SGLang's server."""

import pytest

from tests.real_engines.sglang.families import FAMILIES
from tests.real_engines.sglang.models import ids

FLAGS = ["--skip-tokenizer-init", "--max-running-requests", "2"]
ROUNDING = 0.01


@pytest.mark.parametrize("name", FAMILIES)
def test_a_second_turn_after_a_restart_equals_the_live_cache(serve, make_daemon, tmp_path, name):
    family, daemon = FAMILIES[name], make_daemon().start()
    model = family.save(tmp_path / "model")
    flags = [*FLAGS, "--dtype", family.dtype, "--page-size", str(family.page_tokens)]
    flags += family.flags.split()
    # Its default is bfloat16 for any model, in which Triton's interpreter can't compute.
    env = {"SGLANG_MAMBA_CONV_DTYPE": family.dtype}
    server, first = (
        serve(model, daemon, flags, env=env),
        ids(0, 2 * max(family.page_tokens, 64) + 3),
    )
    reply, chances, _ = server.generate(first, 2)
    assert None not in chances, "the model gives NaN"
    server.forget()
    # Without the daemon, so that nothing of the second turn is stored.
    assert daemon.stop() == 0
    second = [*first, *reply, *ids(1, 3)]
    server.generate(first, 2)
    *live, loaded = server.generate(second, 2)
    assert loaded == 0
    _, cold, _ = server.generate(second, 2, cache_salt="cold")
    assert live[1] == pytest.approx(cold, abs=ROUNDING)
    server.stop()

    server = serve(model, daemon.start(), flags, env=env)
    *restored, loaded = server.generate(second, 2)
    assert restored == live
    assert loaded >= 0.9 * len([*first, *reply])
    assert daemon.counter("hit_tokens.disk") >= loaded

    for pool in family.pools:
        server.forget()
        server.spoil(pool)
        _, chances, loaded = server.generate(second, 2)
        assert loaded and chances != pytest.approx(live[1], abs=ROUNDING), pool
    daemon.assert_sound()
