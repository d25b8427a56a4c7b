"""A process that counts in memory, and a model of what it should say next."""

from dataclasses import dataclass, replace

_START = (
    "mkfifo /run/ask /run/answer; echo 0 >/root/count;"
    "(exec 3<>/root/held; rm /root/held; n=0; while read -r </run/ask; do"
    " printf x >&3; echo $((++n)) >/root/count; echo $n $BASHPID >/run/answer; done) & echo $!"
)
# Its count, its pid, the size of a file that only it holds open, and what it wrote on the disk.
_STEP = (
    "echo >/run/ask; read -r n pid </run/answer; held=$(</proc/$pid/fd/3);"
    "echo $n $pid ${#held} $(</root/count)"
)


@dataclass
class Counter:
    pid: int
    count: int = 0

    @classmethod
    def start(cls, sandbox):
        counter = cls(int(sandbox.run(_START).stdout))
        counter.step(sandbox)
        return counter

    def step(self, sandbox):
        result = sandbox.run(_STEP, timeout=60)
        self.count += 1
        assert result.stdout.split() == [str(n) for n in (self.count, self.pid, *[self.count] * 2)]

    def copy(self):
        return replace(self)

    def check_only_its_file_is_left(self, sandbox):
        assert sandbox.run("cat /root/count; ls /run/ask").stdout == f"{self.count}\n"
