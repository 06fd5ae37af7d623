"""The thread that runs backward passes beside forward passes."""

import contextvars
import multiprocessing
import threading
import weakref

import pytest
import torch
from ranks import CONTEXT

from moe_comm.layer.interleaving import Interleaver

CPU = torch.device("cpu")
SETTING = contextvars.ContextVar("setting", default="default")


def in_backward(function):
    found = []
    Interleaver(CPU).run(lambda: None, lambda: found.append(function()))
    return found[0]


def test_one_thread_serves_every_step_also_after_an_exception():
    first = in_backward(threading.current_thread)
    with pytest.raises(ZeroDivisionError):
        in_backward(lambda: 1 / 0)
    assert in_backward(threading.current_thread) is first is not threading.current_thread()


def test_a_second_caller_does_not_wait_for_the_thread_that_is_in_use():
    def inner():
        found = []
        thread = threading.Thread(target=lambda: found.append(in_backward(threading.current_thread)))
        thread.start(), thread.join()
        return found[0] is not threading.current_thread()

    assert in_backward(inner)


def test_nothing_is_left_over_from_the_last_use():
    def state():
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), SETTING.get(), torch.get_num_threads()

    def litter():
        torch.set_grad_enabled(False)
        SETTING.set("litter")
        return state()

    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        with torch.autocast("cpu"):
            assert in_backward(litter) == (False, True, "litter", threads + 1)
    finally:
        torch.set_num_threads(threads)
    assert in_backward(state) == (True, False, "default", threads)


def test_the_idle_thread_keeps_nothing_alive():
    loss = torch.ones((), requires_grad=True) * 2
    reference = weakref.ref(loss)
    Interleaver(CPU).run(lambda: None, loss.backward)
    del loss
    assert reference() is None


def forks_and_ends():
    in_backward(int)
    child = multiprocessing.get_context("fork").Process(target=in_backward, args=[int], daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_forked_child_has_its_own_and_neither_holds_up_exit():
    process = CONTEXT.Process(target=forks_and_ends)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
