"""Plans, tenants and the ladder, as people write them."""

import re
from pathlib import Path

import pytest

from kvtier.core.errors import StartupError
from kvtier.policy.admission.rules import StepKind
from kvtier.server.admission.state import StateFile
from kvtier.server.config.settings import load_settings


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "kvtier.toml").write_text(text)
        return load_settings(tmp_path / "kvtier.toml", {}).rules

    return load


def test_the_manuals_examples_load(load):
    blocks = re.findall(r"```toml\n(.*?)```", Path("docs/admission.md").read_text(), re.DOTALL)
    rules = load("".join(blocks))
    assert set(rules.steps) == set(StepKind)
    assert rules.plans.of("acme", 0).quotas["host"] == 64 * 2**30


@pytest.mark.parametrize(
    ("rate", "per_second", "burst"),
    [("10/s", 10, 10), ("120 per minute", 2, 120), ("90 / 3 Hours", 1 / 120, 90), ("5/ms", 5e3, 5)],
)
def test_rates(load, rate, per_second, burst):
    plan = load(f'default_plan = "a"\n[plans.a]\nrate = "{rate}"').plans.default
    assert (plan.per_second, plan.burst) == (pytest.approx(per_second), burst)


@pytest.mark.parametrize(
    "when", ["2030-01-01", '"2030-01-01"', "2030-01-01T00:00:00", "2030-01-01T02:00:00+02:00"]
)
def test_expiry_is_in_utc_unless_it_says_otherwise(load, when):
    rules = load(f'[plans.a]\n[tenants.t]\nplan = "a"\nexpires = {when}')
    assert rules.plans.tenancies["t"].expires_at == 1_893_456_000


def test_only_the_gate_is_on_the_ladder_by_default(load):
    assert list(load("").steps) == [StepKind.CLOSE_GATE]
    assert list(load("[ladder]\nclose-gate = false\ncut_free = true").steps) == [StepKind.CUT_FREE]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('default_plan = "gold"', r"'gold' is not a plan; add a table \[plans.gold\]"),
        ('[plans.a]\n[tenants.t]\nplan = "b"', "tenant 't', 'b' is not a plan; the plans are a"),
        ('[plans.a]\n[tenants]\nt = "a"', "expected a table with keys of plan, expires"),
        ('[plans.a]\n[tenants.t]\nplan = "a"\nexpires = "01/02/30"', "expires: .* not a date"),
        ('[plans.a]\nclass = "gold"', "a.class: 'gold' is not one of premium, paid, free"),
        ("[plans.a]\nrate = 10", 'a.rate: 10 is not a rate above 0; write it like "10/s"'),
        ('[plans.a]\nrate = "1/month"', "a.rate: .* is not a rate"),
        ("[plans.a]\nburst = 3", "no effect without rate"),
        ("[plans.a]\nconcurrency = true", "a.concurrency: expected a number"),
        ('[plans.a]\nquota = { host = "1GB" }', "did you mean quotas"),
        ('[plans.a]\nquotas = { ram = "1GB" }', "quotas.ram.*'gpu', 'host'"),
        ("[ladder.cap_ouput]\ntokens = 1", "did you mean cap_output"),
        ("[ladder.cap_output]", "cap_output.tokens: Field required"),
        ("[ladder.close_gate]\ntrigger = 1\nrecover = 1.5", "recover must be below trigger"),
        ("[ladder.close_gate]\ntrigger = nan", "close_gate.trigger"),
        ("long_context_share = 50", "long_context_share"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(StartupError, match=message):
        load(text)


def test_a_newer_state_file_is_refused_and_a_damaged_one_passed_over(tmp_path):
    file = tmp_path / "admission.json"
    file.write_text('{"version": 2, "gate": "ajar"}')
    with pytest.raises(StartupError, match="newer kvtier"):
        StateFile(tmp_path)
    file.write_text('{"version": 1, "ga')
    assert StateFile(tmp_path).state.gate == "auto"
