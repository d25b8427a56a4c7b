import pytest

from skerry.errors import InvalidArgumentError
from skerry_services.vm.manifests import Manifest, Manifests, Phase


def test_manifests_outlive_the_service_and_a_torn_one_is_a_failed_sandbox(tmp_path):
    running = Manifest("sbx-a", 1, 512, Phase.RUNNING)
    Manifests(tmp_path).put(running)
    (tmp_path / "sbx-b.json").write_bytes(b"")
    reread = Manifests(tmp_path)
    assert (reread.get("sbx-a"), reread.get("sbx-b").phase) == (running, Phase.FAILING)


@pytest.mark.parametrize("id", ["", "../sbx-a", "sbx-a/b", "sbx-*", "sbx-a\n"])
def test_an_id_cannot_be_a_path(tmp_path, id):
    with pytest.raises(InvalidArgumentError):
        Manifests(tmp_path).remove(id)
