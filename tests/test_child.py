"""The one way in which our children end with us."""

import signal
import subprocess
import sys

import psutil
import pytest

from open_rl.processes.child import Child
from tests.support import are_gone, wait_until

# It prints the id of a grandchild, and neither of the two minds any signal that can be caught.
STUBBORN = ["/bin/sh", "-c", 'trap "" HUP INT TERM; sleep 600 & echo $$ $!; wait']
PARENT = f"""
import os, time
from open_rl.processes.child import Child
child = Child({STUBBORN})
if fork := os.fork():
    os.write(1, b"%d\\n" % fork)  # In one piece, since the child writes there too.
time.sleep(600)
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_child_and_its_children_end_with_us_even_if_a_fork_of_ours_lives_on(ending):
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, text=True) as parent:
        try:
            lines = sorted((parent.stdout.readline().split() for _ in range(2)), key=len)
            (fork,), children = ([psutil.Process(int(pid)) for pid in line] for line in lines)
        finally:
            parent.send_signal(ending)
    try:
        wait_until(lambda: are_gone(children), seconds=20)
    finally:
        fork.kill()


def test_kill_ends_what_a_dead_child_has_left_and_leaves_no_process_of_its_own():
    before = set(psutil.Process().children())
    child = Child(STUBBORN, stdout=subprocess.PIPE)
    grandchild = psutil.Process(int(child.process.stdout.readline().split()[1]))
    child.process.kill()
    child.process.wait()
    assert grandchild.is_running()
    child.kill()
    wait_until(lambda: are_gone([grandchild]), seconds=20)
    assert set(psutil.Process().children()) <= before
