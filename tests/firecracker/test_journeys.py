"""The main journeys, through every service, on a remote Firecracker node.

What happens wholly inside the guest is the same on either VMM, and is left to the stack tier.
"""

from urllib.request import urlopen

from skerry_guest.wiring import BUSYBOX
from tests.stack.test_access import (  # noqa: F401
    call,
    test_a_deadline_suspends_a_busy_sandbox_which_is_then_kept_for_a_time,
)
from tests.stack.test_commands import (  # noqa: F401
    test_a_shell_line_and_an_argument_list,
    test_a_timeout_ends_the_whole_process_tree,
    test_many_commands_run_at_once,
    test_megabytes_pass_through_in_both_directions_at_once,
    test_output_arrives_while_the_command_waits_for_input,
    test_the_largest_allowed_command_runs,
)
from tests.stack.test_egress_journeys import (  # noqa: F401
    agent,
    test_a_policy_is_replaced_while_the_sandbox_runs,
    test_one_command_reaches_a_server_with_the_secret_attached,
    test_the_secret_is_nowhere_in_the_guests_memory_or_disk,
    test_udp_and_ipv6_fail_at_once,
    token,
)
from tests.stack.test_files import (  # noqa: F401
    test_a_checkpoint_in_the_middle_of_a_write_a_read_and_a_watch_loses_nothing,
    test_what_is_written_is_read_back_and_seen_by_commands,
)
from tests.stack.test_guest import (  # noqa: F401
    test_a_create_is_a_restore_with_an_identity_of_its_own,
    test_a_user_cannot_become_root_through_the_agent,
    test_sizes_can_be_chosen,
    test_with_no_policy_there_is_no_way_out_and_trying_fails_at_once,
)
from tests.stack.test_lifecycle import (  # noqa: F401
    test_a_process_keeps_its_count_pid_and_open_file_through_everything,
    test_a_reader_notices_nothing_but_a_pause,
)
from tests.stack.test_terminals import test_a_terminal_is_the_commands_own_and_can_be_resized  # noqa: F401
from tests.stack.test_volumes import test_what_one_sandbox_writes_a_later_one_reads, volume  # noqa: F401
from tests.support.kvm_host import must
from tests.support.waiting import eventually


def test_the_command_line_runs_a_command_on_firecracker(stack, sandbox):
    assert stack.ok("run", "--", "python3", "-c", "print(6*7)") == "42\n"
    assert (sandbox.info.vmm, sandbox.info.node) == ("firecracker", "kvm")


def test_a_templates_server_is_up_at_create_and_its_port_is_reached(stack):
    stack.client.templates.build(
        "served",
        dockerfile="FROM base",
        start=f"echo served >index.html; exec {BUSYBOX} httpd -f -p 127.0.0.1:8000",
        ready="exec 3<>/dev/tcp/127.0.0.1/8000",
    )
    with (
        stack.client.create(template="served") as box,
        box.ports.forward(8000) as forward,
        urlopen(forward.url) as page,
    ):
        assert (page.read(), box.info.vmm) == (b"served\n", "firecracker")


def test_the_trace_crosses_to_the_remote_node(stack, sandbox):
    spans = {span.name: span for span in stack.client.trace(sandbox.id).spans}
    assert spans["restore"].service == "dataplane"
    order = [spans[name].start_time for name in ("record", "restore", "wake")]
    assert order == sorted(order)


async def test_delete_leaves_nothing_on_the_node(stack, kvm_host):
    with stack.client.create() as sandbox:
        # Both complain of whatever else ends while they look.
        look = (
            "exec 2>/dev/null;"
            f"find {kvm_host.scratch}/node /run/skerry-* /sys/fs/cgroup -name '{sandbox.id}*';"
            f"grep -l '{sandbox.id[:-1]}[{sandbox.id[-1]}]' /proc/[0-9]*/cgroup; true"
        )
        # Its jail, disk, manifest, namespace, cgroup and process.
        assert len((await must(kvm_host, look)).split()) >= 6
    assert await must(kvm_host, look) == ""


def test_a_guest_that_reboots_is_shown_as_failed(stack):
    with stack.client.create() as sandbox:
        sandbox.start("read -r; echo b >/proc/sysrq-trigger").write("\n")
        eventually(lambda: sandbox.refresh().state == "failed")
        assert "rebooted" in sandbox.info.failure
