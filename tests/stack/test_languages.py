"""The examples for Go, Node and grpcurl, which know the API from protos/ alone."""

import os
import subprocess

import pytest

from tests.support import languages
from tests.support.languages import EXAMPLES


@pytest.fixture
def go_example():
    return languages.go_example()


@pytest.fixture
def node_modules():
    return languages.node_modules()


@pytest.fixture
def grpcurl():
    return languages.grpcurl()


def check(stack, *example, **env):
    env = os.environ | env | stack.json("env")
    command = 'hostname; echo "$((6 * 7))" >&2; exit 3'
    result = subprocess.run([*example, command], env=env, capture_output=True, text=True, cwd="/")
    assert (result.returncode, result.stderr) == (3, "42\n")
    life = stack.client.events.list(sandbox=result.stdout.strip())
    assert [event.state for event in life] == ["creating", "running", "deleting", "deleted"]


def test_go(stack, go_example):
    check(stack, go_example)


def test_node(stack, node_modules):
    check(stack, "node", EXAMPLES / "node/main.js", NODE_PATH=str(node_modules))


def test_grpcurl(stack, grpcurl):
    check(stack, EXAMPLES / "grpcurl/run", PATH=f"{grpcurl.parent}:{os.environ['PATH']}")
