import pytest


@pytest.mark.long
def test_an_operator_measures_creates_beside_a_running_stack(stack, tmp_path):
    count = "SELECT count(*) FROM sandboxes"
    recorded, svg = stack.sql(count), tmp_path / "latency.svg"

    report = stack.json("bench", "--only", "latency", "--rounds", "1", "--plot", svg)

    assert (report["vmm"], list(report["measures"])) == ("qemu", ["latency"])
    latency = report["measures"]["latency"]
    for timing in latency["timings"]:
        assert timing["samples_ms"] == [timing["p50_ms"]] == [timing["p99_ms"]]
    assert {type(figure["is_met"]) for figure in latency["figures"] if figure["at_most"]} == {bool}
    hit, miss = ({phase["name"] for phase in side} for side in latency["phases"].values())
    assert "claim" in hit - miss
    assert "restore" in miss - hit
    assert "wake" in hit & miss
    assert "Pool hit" in svg.read_text()
    assert stack.sql(count) == recorded
    assert list(stack.home.glob("skerry-bench-*")) == []
