import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")
# To run a program as another user, Python forks. gRPC would start its threads again in the child,
# where they can abort it before the exec.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


@pytest.fixture(scope="session")
def internet(tmp_path_factory):
    from tests.support.internet import open_internet

    with open_internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


def pytest_collection_finish(session):
    """Downloads and builds what the chosen tests need, and then cuts this process off."""
    tiers = {item.path.parent.name for item in session.items} - {"unit"}
    if not tiers or session.config.option.collectonly:
        return
    if os.geteuid() != 0:
        pytest.exit("tests with VMs need root; run them with sudo scripts/test", returncode=1)
    for name in [name for name in os.environ if name.startswith(("SKERRY_", "OTEL_"))]:
        if name not in ("SKERRY_DEBIAN_MIRROR", "SKERRY_PROXY"):
            del os.environ[name]
    from tests.support import assets, composed, languages, world

    fixtures = {name for item in session.items for name in item.fixturenames}
    assets.prepare(fixtures)
    languages.prepare(fixtures)
    composed.prepare(fixtures)
    world.seal()
