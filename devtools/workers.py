"""Runs jobs in worker processes, so that a crash or a hang is a result like any other."""

import multiprocessing
import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


class Worker:
    def __init__(self, function, memory):
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(function, far_end, memory), daemon=True)
        self.process.start()
        far_end.close()
        self.pipe.recv()  # its start-up does not count against the first job

    def ask(self, job, seconds):
        """Raises ChildProcessError if it crashes or takes too long."""
        try:
            self.pipe.send(job)
            if self.pipe.poll(seconds):
                return self.pipe.recv()
            problem = f"no answer in {seconds} s"
        except (EOFError, OSError):
            self.process.join(5)
            problem = f"crashed with exit code {self.process.exitcode}"
        self.stop()
        raise ChildProcessError(problem)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def serve(function, pipe, memory):
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if memory and os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    pipe.send(None)
    with suppress(EOFError):
        while True:
            pipe.send(function(*pipe.recv()))


def run_jobs(function, jobs, workers, seconds, memory=None):
    """Yields `function(*job)` for each job in order, or a ChildProcessError where its worker crashed or hung."""
    started, own = queue.SimpleQueue(), threading.local()

    def run(job):
        if not getattr(own, "worker", None):
            own.worker = Worker(function, memory)
            started.put(own.worker)
        try:
            return own.worker.ask(job, seconds)
        except ChildProcessError as error:
            own.worker = None
            return error

    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(run, jobs)
    finally:
        pool.shutdown(cancel_futures=True)
        while not started.empty():
            started.get().stop()
