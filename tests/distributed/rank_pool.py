"""Processes that stay up between tests, since importing torch costs more than most tests do.

They use NCCL alone, as users do, where each rank has a GPU, and otherwise gloo, over loopback.
"""

import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from gloo_staging import stage_through_cpu

TIMEOUT_SECONDS = 240
# Imported once, by the process that the ranks are forked from. Nothing here may ask about
# CUDA, as Inductor's compile_fx does: no forked rank could then initialise it.
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torchfp8.distributed._tp.linear",
    "torchfp8.distributed._fsdp.adoption",
    "torchfp8.testing",
    "pytest",
]


class RankError(Exception):
    pass


class Pool:
    def __init__(self, size, device, store):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, device, store, theirs))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, function, arguments):
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                ranks = [self.pipes.index(pipe) for pipe in waiting]
                raise RankError(f"ranks {ranks} did not finish in {TIMEOUT_SECONDS} s")
            for pipe in ready:
                try:
                    failure, results[pipe] = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    raise RankError(f"on rank {self.pipes.index(pipe)}:\n{failure}")
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


class Pools:
    """One pool for each number of ranks and device. A failure ends its pool."""

    def __init__(self, tmp_path_factory):
        self.tmp_path_factory = tmp_path_factory
        self.running = {}
        self.start_failures = {}

    def run(self, size, function, *, device, **arguments):
        """Each rank's result."""
        if (size, device) not in self.running:
            self._start(size, device)
        return self._run((size, device), function, {"device": device, **arguments})

    def close(self):
        while self.running:
            self.running.popitem()[1].close()

    def _run(self, key, function, arguments):
        try:
            return self.running[key].run(function, arguments)
        except BaseException:
            self.running.pop(key).close()
            raise

    def _start(self, size, device):
        if device == "cuda" and size > max(2, torch.cuda.device_count()):
            pytest.skip(f"needs {size} GPUs")
        if failure := self.start_failures.get((size, device)):
            pytest.fail(f"{size} ranks did not start: {failure}", pytrace=False)
        store = self.tmp_path_factory.mktemp("ranks") / "store"
        self.running[size, device] = Pool(size, device, store)
        try:
            self._run((size, device), _try_collectives, {"device": device})
        except RankError as error:
            self.start_failures[size, device] = str(error).splitlines()[-1]
            raise


def _try_collectives(device):
    mesh = dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),))
    part, whole = torch.ones(1, device=device), torch.ones(mesh.size(), device=device)
    dist.all_gather_into_tensor(whole, part)
    dist.reduce_scatter_tensor(part, whole)
    summed = dist.tensor.DTensor.from_local(whole, mesh, [dist.tensor.Partial()])
    summed.redistribute(placements=[dist.tensor.Shard(0)]).full_tensor().tolist()


def _serve(rank, size, device, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() >= size:
            backend = "nccl"
        else:
            _staging = stage_through_cpu("CUDA")
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    while True:
        try:
            function, arguments = pipe.recv()
            torch.manual_seed(0)
            torch.compiler.reset()
            pipe.send((None, function(**arguments)))
        except EOFError:
            return
        except BaseException:  # pytest's own failures are no Exception.
            pipe.send((traceback.format_exc(), None))
