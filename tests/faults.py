"""Forked children, and hooks at each file-system step of a write."""

import itertools
import os
import pickle
import signal
import traceback
import warnings
from contextlib import contextmanager

import pytest

STEPS = ("open", "pwrite", "ftruncate", "fsync", "mkdir", "link", "rename", "unlink", "rmdir")


@contextmanager
def hooked(hook, names=STEPS):
    """Call `hook(name, arguments)` before each call that changes a file or folder. It may raise."""

    def wrap(name, real):
        def call(*arguments, **options):
            if name != "open" or arguments[1] & os.O_CREAT:
                hook(name, arguments)
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        yield


def at_step(step, action, names=STEPS):
    """Call `action` before the call with this number, counting from 0."""
    counter = itertools.count()
    return hooked(lambda *_: next(counter) == step and action(), names)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pause():
    signal.raise_signal(signal.SIGSTOP)


class Child:
    """Runs `work(*arguments)` in a forked process."""

    def __init__(self, work, *arguments):
        reading, writing = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # idle threads
            self.pid = os.fork()
        if not self.pid:
            try:
                os.close(reading)
                with open(writing, "wb") as pipe:
                    pipe.write(_outcome(work, arguments))
            finally:
                os._exit(0)
        os.close(writing)
        self._reading = reading

    def paused(self):
        """Wait until it has paused itself or ended, and tell which."""
        return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED

    def send(self, number):
        os.kill(self.pid, number)

    def result(self):
        """What it returned or raised, or "killed"."""
        with open(self._reading, "rb") as pipe:
            outcome = pipe.read()
        if (status := os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])) == -signal.SIGKILL:
            return "killed"
        assert status == 0, f"the child ended with {status}"
        value, error = pickle.loads(outcome)
        if error:
            raise error
        return value


def _outcome(work, arguments):
    try:
        return pickle.dumps((work(*arguments), None))
    except BaseException as error:
        error.add_note(traceback.format_exc())
        return pickle.dumps((None, error))


def together(*works):
    """Run each in a process, all released at one moment, and return their results."""
    gate, opener = os.pipe()

    def start(work):
        os.read(gate, 1)
        return work()

    children = [Child(start, work) for work in works]
    os.write(opener, bytes(len(works)))
    os.close(gate)
    os.close(opener)
    return [child.result() for child in children]


def stopped_at(step, action, work, *arguments, names=STEPS):
    """A child that calls `action` at a step of its work."""

    def run():
        with at_step(step, action, names):
            return work(*arguments)

    return Child(run)
