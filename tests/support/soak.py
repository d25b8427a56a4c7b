"""Clients that work at random while things break, each checking what it was told was done.

A sandbox holds a number in its memory and on its disk. A call that fails may have taken effect or
not, so the model is the set of numbers that it may hold, which the next read narrows to one.
"""

import itertools
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from skerry import Client, errors

_PASSING = (errors.UnavailableError, errors.AbortedError)
_WRITE = "echo {0} >/dev/shm/number; echo {0} >/root/number"
_READ = "kill -0 $(</dev/shm/pid) && echo $(</dev/shm/number) $(</root/number)"
_START = "sleep infinity >/dev/null 2>&1 & echo $! >/dev/shm/pid"
_MAX_SANDBOXES, _MAX_CHECKPOINTS = 2, 3
# How often each is drawn, beside the others.
_WEIGHTS = {
    "write": 10,
    "read": 10,
    "file": 6,
    "policy": 3,
    "secret": 3,
    "listing": 3,
    "create": 4,
    "delete": 5,
    "fork": 2,
    "create_from": 2,
    "pause": 3,
    "suspend": 3,
    "resume": 3,
    "checkpoint": 4,
    "rollback": 4,
    "forget": 2,
}


class Faults:
    """When something was broken. A call may fail only if it was under way at such a time."""

    def __init__(self):
        self.seen = Counter()
        self._mended_at = 0

    @contextmanager
    def during(self, name):
        self.seen[name] += 1
        self._mended_at = float("inf")
        yield
        # Those who had called the service try again for a moment before they know that it is back.
        self._mended_at = time.monotonic() + 5

    def excuse(self, began):
        return began < self._mended_at


@dataclass
class Model:
    numbers: set
    state: str | None = "running"


class Worker:
    def __init__(self, stack, faults, name, seed):
        self.client = Client(*stack.credentials)
        self.done, self.failed = Counter(), Counter()
        self._faults, self._name = faults, name
        self._chance = random.Random(f"{seed} {name}")
        self._numbers = itertools.count(1)
        self._boxes, self._checkpoints = {}, {}

    def work(self, budget):
        while budget.take():
            (verb,) = self._chance.choices(*zip(*self._possible().items(), strict=True))
            box = self._chance.choice(list(self._boxes) or [None])
            began = time.monotonic()
            try:
                getattr(self, f"_{verb}")(box)
                self.done[verb] += 1
            except _PASSING as error:
                if not self._faults.excuse(began):
                    raise
                self.failed[error.reason] += 1
                self._insist(self._find_out, box)

    def check_and_clear_away(self):
        """All that was acknowledged is there, with what it held."""
        self._listing(None)
        for box in list(self._boxes):
            self._read(box)
            self._delete(box)
        for checkpoint, number in self._checkpoints.items():
            with self.client.create(checkpoint=checkpoint) as box:
                assert box.run(_READ).stdout.split() == [str(number)] * 2
            self.client.checkpoints.delete(checkpoint)
        self._checkpoints.clear()

    def _possible(self):
        barred = set()
        if not self._boxes:
            return {"create": 1}
        if len(self._boxes) >= _MAX_SANDBOXES:
            barred |= {"create", "fork", "create_from"}
        if len(self._checkpoints) >= _MAX_CHECKPOINTS:
            barred |= {"checkpoint"}
        if not self._checkpoints:
            barred |= {"create_from", "forget"}
        if not any(each.sandbox == box.id for each in self._checkpoints for box in self._boxes):
            barred |= {"rollback"}
        return {verb: weight for verb, weight in _WEIGHTS.items() if verb not in barred}

    def _insist(self, call, *arguments):
        patience = {"stop": stop_after_delay(180), "wait": wait_fixed(0.5), "reraise": True}
        return Retrying(retry=retry_if_exception_type(_PASSING), **patience)(call, *arguments)

    def _find_out(self, box):
        """After a call that failed: waits for whatever it began, and deletes what it made."""
        if box in self._boxes:
            # Operations on one sandbox take turns, so this one returns after any other.
            box.resume()
            self._boxes[box].state = "running"
        known = {each.id for each in self._boxes}
        for found in self.client.list(labels={"worker": self._name}):
            if found.id not in known:
                found.delete()
        if box:
            for checkpoint in set(self.client.checkpoints.list(sandbox=box.id)):
                if checkpoint not in self._checkpoints:
                    self.client.checkpoints.delete(checkpoint)

    def _create(self, _):
        box, number = self.client.create(labels={"worker": self._name}), next(self._numbers)
        assert box.run(f"{_START}; {_WRITE.format(number)}").exit_code == 0
        self._boxes[box] = Model({number})

    def _create_from(self, _):
        checkpoint = self._chance.choice(list(self._checkpoints))
        box = self.client.create(checkpoint=checkpoint, labels={"worker": self._name})
        self._boxes[box] = Model({self._checkpoints[checkpoint]})

    def _fork(self, box):
        (child,) = box.fork()
        self._boxes[child] = Model(set(self._boxes[box].numbers))

    def _delete(self, box):
        self._insist(box.delete)
        del self._boxes[box]

    def _write(self, box):
        # A write that failed could be half done, so it is repeated until it is acknowledged.
        number = next(self._numbers)
        assert self._insist(box.run, _WRITE.format(number)).exit_code == 0
        self._boxes[box] = Model({number})

    def _read(self, box):
        result = box.run(_READ)
        allowed = [f"{number} {number}\n" for number in self._boxes[box].numbers]
        assert result.stdout in allowed, (box, result)
        self._boxes[box] = Model({number := int(result.stdout.split()[0])})
        return number

    def _file(self, box):
        content = self._chance.randbytes(self._chance.randrange(200_000))
        box.files.write("/root/file", content)
        self._boxes[box].state = "running"
        assert box.files.read("/root/file") == content

    def _policy(self, box):
        allow = [f"host-{next(self._numbers)}.test"]
        box.set_policy(allow)
        assert box.refresh().allow == allow

    def _secret(self, box):
        name = f"{self._name}-{next(self._numbers)}"
        self.client.secrets.set(name, "a value", hosts="api.test", header="X: {}", sandbox=box.id)
        assert name in [each.name for each in self.client.secrets.list()]
        self.client.secrets.delete(name, sandbox=box.id)

    def _listing(self, _):
        listed = self.client.list(labels={"worker": self._name})
        states = {box.id: model.state for box, model in self._boxes.items()}
        assert {box.id: box.info.state for box in listed} == states
        assert set(self._checkpoints) <= set(self.client.checkpoints.list())

    def _pause(self, box):
        if self._boxes[box].state == "suspended":
            box.resume()
        self._boxes[box].state = box.pause().state

    def _suspend(self, box):
        self._boxes[box].state = box.suspend().state

    def _resume(self, box):
        self._boxes[box].state = box.resume().state

    def _checkpoint(self, box):
        number = self._read(box)
        self._checkpoints[box.checkpoint()] = number

    def _rollback(self, _):
        pairs = [(b, c) for b in self._boxes for c in self._checkpoints if c.sandbox == b.id]
        box, checkpoint = self._chance.choice(pairs)
        self._boxes[box].numbers.add(self._checkpoints[checkpoint])
        try:
            box.rollback(checkpoint)
        except _PASSING:
            self._insist(self._find_out, box)
            raise
        self._boxes[box] = Model({self._checkpoints[checkpoint]})

    def _forget(self, _):
        checkpoint = self._chance.choice(list(self._checkpoints))
        del self._checkpoints[checkpoint]
        self._insist(self._delete_if_there, checkpoint)

    def _delete_if_there(self, checkpoint):
        if checkpoint in self.client.checkpoints.list():
            self.client.checkpoints.delete(checkpoint)


class Budget:
    """The operations that the workers share."""

    def __init__(self, operations):
        self.left = operations
        self._lock = threading.Lock()

    def take(self):
        with self._lock:
            self.left -= 1
            return self.left >= 0
