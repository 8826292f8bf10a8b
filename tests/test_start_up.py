"""What is put off so that commands start sooner must still be right."""

import importlib
import pkgutil

import agentstated
from agentstated import regex
from agentstated.agents.names import NAMES
from agentstated.agents.registry import AGENTS


def test_every_lazy_pattern_compiles():
    modules = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(agentstated.__path__, "agentstated.")
    ]
    lazy = [value for m in modules for value in vars(m).values() if type(value) is type(regex.lazy(""))]
    assert lazy and all(value.pattern for value in lazy)


def test_the_names_are_those_of_the_registry():
    assert tuple(agent.name for agent in AGENTS) == NAMES
