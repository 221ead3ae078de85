from tests.support.kv import restore, save, tokens_for
from tests.support.requests import requests_of
from tests.support.watching import scrape


def test_every_counter_in_the_status_is_a_metric(watched, spec, session):
    """`assert_sound` checks the same for the counters that only a fault moves."""
    cache, tokens = watched.cache(spec), tokens_for(0, 1000)
    save(cache, session, tokens)
    watched.move(session, "disk")
    restore(cache, session, tokens + tokens)
    cache.lookup(tokens)
    watched.flush()
    requests_of(watched, spec.name, 1)
    counters, metrics = watched.status()["counters"], scrape(watched)
    assert {
        "saves",
        "hit_tokens.disk",
        "written_bytes.disk",
        "prompt_tokens.disk",
    } <= counters.keys()
    for key, count in counters.items():
        name, dot, label = key.replace("microseconds", "seconds").partition(".")
        scale = 1e6 if "microseconds" in key else 1
        assert metrics[f"{name}_total{' ' * len(dot)}{label}"] == count / scale
