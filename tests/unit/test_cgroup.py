import os

from skerry_dataplane import cgroup


def test_a_kernel_thread_is_not_taken_for_a_vmm(monkeypatch):
    assert cgroup.is_user_process(os.getpid())
    stat = "77 (kvm-nx-lpage-recovery-76) S 2 0 0 0 -1 2129984 0 0 0 0"
    monkeypatch.setattr(cgroup.Path, "read_text", lambda _: stat)
    assert not cgroup.is_user_process(77)


def test_under_v1_a_vmm_leaves_every_hierarchy_by_which_a_container_could_be_emptied():
    memberships = (
        "6:name=systemd:/docker/a:b\n5:pids:/docker/a\n4:cpu,cpuacct:/docker/a\n"
        "3:freezer:/docker/a\n2:net_cls,net_prio:/docker/a\n1:blkio:/\n0::/docker/a\n"
    )
    assert [str(path.relative_to("/sys/fs/cgroup")) for path in cgroup.ways_out(memberships)] == [
        "systemd/tasks",
        "freezer/tasks",
        "net_cls,net_prio/tasks",
        "unified/cgroup.procs",
    ]
