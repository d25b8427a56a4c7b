import os

from skerry_dataplane import cgroup


def test_a_kernel_thread_is_not_taken_for_a_vmm(monkeypatch):
    assert cgroup.is_user_process(os.getpid())
    stat = "77 (kvm-nx-lpage-recovery-76) S 2 0 0 0 -1 2129984 0 0 0 0"
    monkeypatch.setattr(cgroup.Path, "read_text", lambda _: stat)
    assert not cgroup.is_user_process(77)
