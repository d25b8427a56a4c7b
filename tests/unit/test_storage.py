"""The pure parts of storing snapshots: differences, packs, chains and garbage."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from skerry_common import ids
from skerry_common.btrfs import Extent
from skerry_common.layout import Layout
from skerry_services.controller.collector import garbage
from skerry_services.volume import pages
from skerry_services.volume.manifests import MAX_DEPTH, Layer, layers_to_merge
from skerry_services.volume.pages import PAGE_BYTES
from skerry_services.volume.pool import Lineage, Pool

# For each page of a file: a hole, a block that cannot be placed, or where its block is.
layouts = st.lists(st.sampled_from(["hole", None, 0, 7]), max_size=20)


def extents(layout):
    position = 0
    for shift, run in itertools.groupby(layout):
        end = position + len(list(run)) * PAGE_BYTES
        if shift != "hole":
            yield Extent(position, end, shift)
        position = end


@given(layouts, layouts)
def test_a_page_is_looked_at_unless_both_files_have_the_same_block_or_none(ours, theirs):
    pairs = itertools.zip_longest(ours, theirs, fillvalue="hole")
    expected = [number for number, (a, b) in enumerate(pairs) if a != b or a is None]
    found = pages.unshared(extents(ours), extents(theirs))
    assert [number for first, end in found for number in range(first, end)] == expected


contents = st.lists(st.sampled_from(b"\0ab"), min_size=8, max_size=8)


@given(contents, contents)
def test_the_changed_pages_laid_over_the_old_file_give_the_new(tmp_path_factory, old, new):
    folder = tmp_path_factory.mktemp("pages")
    for name, content in (("old", old), ("new", new)):
        (folder / name).write_bytes(b"".join(bytes([byte]) * PAGE_BYTES for byte in content))
    changed = [number for number in range(8) if old[number] != new[number]]
    packs = list(pages.pack(folder / "new", pages.join((n, n + 1) for n in changed)))
    for runs, content in packs:
        pages.unpack(folder / "old", runs, content, is_blank=False)
    assert (folder / "old").read_bytes() == (folder / "new").read_bytes()
    assert sum(len(content) for _, content in packs) == PAGE_BYTES * sum(
        new[n] != 0 for n in changed
    )


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=5))
def test_a_chain_stays_shallow_and_pages_are_uploaded_only_a_few_times(pattern):
    chain, uploaded = [Layer("base", "", 10, is_shared=True)], 0
    history = list(itertools.islice(itertools.cycle(pattern), 1000))
    for size in history:
        kept = len(chain) - layers_to_merge(chain, size)
        size += sum(layer.pages for layer in chain[kept:])
        chain, uploaded = [*chain[:kept], Layer("own", "", size, is_shared=False)], uploaded + size
        assert (len(chain) <= MAX_DEPTH, chain[0].stem) == (True, "base")
    assert uploaded < 12 * sum(history)


def test_garbage_spares_what_is_in_use_and_what_an_upload_may_need():
    old, kept, new = (f"snp-{letter * 20}" for letter in "abc")
    keys = [f"{old}.disk.1", f"{kept}.disk.1", f"{kept}.memory.1", f"{new}.disk.1", "base-a.disk.1"]
    assert garbage(keys, {f"{kept}.disk"}, {new}) == [keys[0], keys[2]]
    assert garbage(keys, {f"{kept}.disk"}, set()) == [keys[0], *keys[2:]]


def test_a_base_snapshot_that_is_deleted_as_the_pool_is_listed_is_passed_over(tmp_path):
    (layout := Layout(tmp_path)).pool.mkdir()
    pool = Pool(layout, tmp_path)
    kept, gone = (layout.snapshot(ids.new("base")) for _ in range(2))
    kept.mkdir()
    Lineage("base-kept", is_fragmented=False).write(kept)
    # Its name is listed, and there is then nothing in it to read.
    gone.mkdir()
    assert pool.by_instance() == {"base-kept": kept}
