import pytest

from tests.support import assets, e2b_hosts, languages, mirror, wheels, world
from tests.support.internet import SHARED
from tests.support.search import holds
from tests.support.stack import Stack


@pytest.fixture(scope="session")
def stack(tmp_path_factory, internet):
    """One stack for most tests. Its home lies in a folder that only root can enter."""
    stack = Stack(
        tmp_path_factory.mktemp("home"),
        internet=internet,
        controller_listen=world.free_address(),
        **e2b_hosts.settings(internet, tmp_path_factory.mktemp("tls")),
    )
    with stack.running():
        yield stack


@pytest.fixture(scope="module")
def sandbox(stack):
    with stack.client.create(env={"FROM_SANDBOX": "yes"}) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def debian(internet):
    """Serves Debian's archive at the names where guests look for it."""
    copy = mirror.build(assets.builder)
    folders = {each.name: each for each in copy.glob("hosts/*")}
    internet.site.folders.update(folders)
    internet.names.update(dict.fromkeys(folders, SHARED))
    return copy


@pytest.fixture(scope="session")
def python_index(internet):
    internet.site.folders[wheels.host()] = wheels.build(assets.builder)
    internet.names[wheels.host()] = SHARED


@pytest.fixture(scope="module")
def e2b_env(stack):
    """As after `eval "$(skerry env)"`. What E2B's SDKs leave behind is cleared away."""
    variables = {name: value for name, value in stack.json("env").items() if "E2B" in name}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables
    for left in stack.client.list(labels={"skerry.e2b": "true"}):
        left.delete()


@pytest.fixture(scope="session")
def e2b_baseline():
    return languages.e2b_baseline()


@pytest.fixture(scope="session")
def seaweedfs():
    return languages.seaweedfs()


@pytest.fixture
def restart(stack):
    async def restart():
        stack.ok("down")
        assert stack.kernel_traces() == []
        stack.ok("up", "--detach")

    return restart


@pytest.fixture
def find_in_vm(stack):
    """Says which of a sandbox's memory and disk hold a text."""

    async def find(id, text):
        return {name for name in ("memory", "disk") if holds(stack.layout.live(id) / name, text)}

    return find


@pytest.fixture
def new_stack(tmp_path):
    """Makes stacks that are not running yet, and clears them away."""
    made = []

    def new_stack(name="home", **options):
        made.append(Stack(tmp_path / name, **options))
        return made[-1]

    yield new_stack
    for stack in made:
        stack.destroy()
