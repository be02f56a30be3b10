"""Compile in many processes at once, then time in one at a time, on a quiet device."""

import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback

from benchmarks.kernels import rivals

_TIMING_SECONDS = 40  # for one task, with a new worker's start and qcomm's own compiling


# Why a task lacks its compiled rival, through no fault of its own.
OUT_OF_TIME, LOST = "no time was left to compile it", "its compiled code went with its process"


class Failed(Exception):
    pass


class Worker:
    def __init__(self, setting):
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the cores
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, setting), daemon=True)
        self.process.start()
        theirs.close()

    def reply(self, seconds):
        try:
            fault, result = self.pipe.recv() if self.pipe.poll(seconds) else ("out of time", None)
        except (EOFError, OSError):
            fault = "its process died"
        if fault:
            raise Failed(fault)
        return result

    def stop(self):
        self.process.kill()
        self.process.join(10)


def _serve(pipe, setting):
    rivals.set_up(setting)
    while True:
        try:
            function, task, *args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(("", function(task, setting, *args)))
        except Exception as error:
            sys.stderr.write(f"{task}: {traceback.format_exc(limit=-6)[-3000:]}\n")
            pipe.send((" ".join(f"{type(error).__name__}: {error}".split())[:200], None))


def prepare_all(tasks, setting, count, seconds):
    """For each task, the worker that compiled it or else the reason why none did."""
    outcomes = dict.fromkeys(tasks, OUT_OF_TIME)
    todo, idle, busy = list(tasks), [Worker(setting) for _ in range(count)], {}
    deadline = time.monotonic() + seconds
    while (busy or (todo and idle)) and time.monotonic() < deadline:
        while todo and idle:
            worker, task = idle.pop(), todo.pop(0)
            worker.pipe.send((rivals.prepare, task))
            busy[worker.pipe] = worker, task
        for pipe in multiprocessing.connection.wait(list(busy), deadline - time.monotonic()):
            worker, task = busy.pop(pipe)
            try:
                worker.reply(0)
                outcomes[task] = worker
            except Failed as error:
                outcomes[task] = str(error)
            worker.process.join(0.1 * isinstance(outcomes[task], str))
            idle.append(worker if worker.process.is_alive() else Worker(setting))
    for worker, _ in busy.values():
        worker.stop()
    return outcomes


def measure_all(tasks, outcomes, setting):
    """Yields each task with its timings or None, and what went wrong.

    If a task's worker is lost, a spare one times it without the compiled rival.
    """
    spare = None
    for task in tasks:
        worker, note = outcomes[task], ""
        if isinstance(worker, str) or not worker.process.is_alive():
            note = worker if isinstance(worker, str) else LOST
            if spare is None or not spare.process.is_alive():
                spare = Worker(setting)
            worker = spare
        try:
            worker.pipe.send((rivals.measure, task, not note))
            yield (
                task,
                worker.reply(_TIMING_SECONDS),
                note * (task.is_compiled and setting.compiles),
            )
        except (Failed, OSError) as error:
            worker.stop()  # an error on a GPU lasts as long as the process
            yield task, None, str(error)
