"""The check of vLLM's interface, on small packages that stand for its releases."""

import abc
import sys
from dataclasses import dataclass
from types import ModuleType

import pytest

import kvtier
from kvtier.engines.vllm import interface


@dataclass
class Output:
    tokens: int


class Scheduler:
    def __init__(self):
        self.running = []

    def reset(self, preempts, connector=False): ...


def install(monkeypatch, name, **contents):
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    vars(sys.modules[name]).update(contents)


def test_each_name_that_has_gone_or_changed_is_named(monkeypatch):
    install(monkeypatch, "engine.core", Output=Output, Scheduler=Scheduler)
    used = {
        "core": "Output|Result Request",
        "core:Output": "tokens blocks|pages",
        "core:Scheduler": "running waiting reset(preempts) reset() reset(connector)",
        "core:Executor": "call",
        "worker": "Worker",
    }
    assert list(interface.missing_names(used, "engine")) == [
        "core has no Request",
        "Output has no blocks or pages",
        "Scheduler has no waiting",
        "Scheduler has no reset()",
        "Scheduler has no reset(connector)",
        "it has no engine.core:Executor",
        "it has no engine.worker",
    ]


def test_a_new_hook_and_a_new_argument_are_named():
    class Base(abc.ABC):
        @abc.abstractmethod
        def poll(self): ...

        @abc.abstractmethod
        def match(self, request, tokens, *, limit=0): ...

        @abc.abstractmethod
        def finish(self, request, **options): ...

    class Connector(Base):
        def match(self, request, tokens): ...

        def finish(self, ended): ...

    assert list(interface.unfit_hooks(Connector)) == [
        "it asks a connector for poll",
        "it calls match(self, request, tokens, limit)",
    ]


def test_a_release_that_does_not_fit_is_refused_by_its_version(monkeypatch):
    install(monkeypatch, "vllm", __version__="0.9.1")
    with pytest.raises(kvtier.InvalidArgument, match=r"fit vLLM 0\.9\.1: it has no vllm\.envs;"):
        interface.load_connector()
