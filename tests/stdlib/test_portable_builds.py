"""The Pythons of uv and conda leave out some of what Linux offers. tests/pythons runs these tests on such builds."""

import ast
import importlib
import os
from pathlib import Path

import pytest

import kvferry
from kvferry.device.host_pool import create_pool

SYSTEM_MODULES = {"errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"}


def test_a_pool_can_grow_but_not_shrink_and_is_not_inherited():
    with os.fdopen(create_pool(8192), "rb+") as pool:
        pool.truncate(16384)
        with pytest.raises(PermissionError):
            pool.truncate(4096)
        assert not os.get_inheritable(pool.fileno())


def test_this_python_has_every_system_call_and_constant_that_the_package_names():
    used = set()
    for path in Path(kvferry.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        imported = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
        for node in nodes:
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported & SYSTEM_MODULES:
                used.add((node.value.id, node.attr))
    assert ("os", "eventfd") in used
    assert {(module, name) for module, name in used if not hasattr(importlib.import_module(module), name)} == set()
