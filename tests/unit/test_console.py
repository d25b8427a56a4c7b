import os

from skerry_dataplane.console import Console


async def test_a_panic_is_told_with_the_fault_that_led_to_it(tmp_path):
    console = Console(tmp_path / "console", lambda: None)
    os.write(
        console.descriptor,
        b"[ 1.0] Oops: int3: 0000 [#1] SMP\r\n[ 1.0] RIP: 0010:tick+0x8/0x30\r\n",
    )
    assert console.panic() is None
    os.write(console.descriptor, b"[ 1.1] Kernel panic - not syncing: Fatal exception\r\n")
    assert console.panic() == "Fatal exception, Oops: int3: 0000, tick+0x8/0x30"
    console.close()
