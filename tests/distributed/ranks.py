"""A pool of real processes that run test functions together, over gloo on loopback."""

import datetime
import multiprocessing.connection
import os
import traceback

import torch
import torch.distributed as dist

TIMEOUT = 300  # seconds; a cold compilation on a busy machine takes minutes


def _serve(rank, size, rendezvous, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT / 2)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, size, rank)
    while True:
        function, args = pipe.recv()
        try:
            torch.manual_seed(0)
            function(*args)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    """Starts on first use, and afresh after a failure, which may leave collectives half done."""

    def __init__(self, size, new_folder):
        self.size, self.new_folder, self.workers = size, new_folder, []

    def _start(self):
        context, rendezvous = multiprocessing.get_context("forkserver"), self.new_folder() / "store"
        context.set_forkserver_preload(
            ["tests.distributed.comparison", "switch_kernels.distributed"]
        )
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = (rank, self.size, rendezvous, theirs)
            self.workers.append((context.Process(target=_serve, args=args, daemon=True), ours))
            self.workers[-1][0].start()

    def run(self, function, *args):
        if not self.workers:
            self._start()
        for _, pipe in self.workers:
            pipe.send((function, args))
        waiting = [pipe for _, pipe in self.workers]
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            try:
                failure = ready[0].recv() if ready else "the ranks hang"
            except EOFError:
                failure = "a rank has died; see the captured stderr"
            if failure:
                self.stop()
                raise AssertionError(failure)
            waiting.remove(ready[0])

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []
