"""Real gloo ranks on loopback, set up as torchrun would."""

import datetime
import multiprocessing
import os
import tempfile

import torch.distributed as dist


def on_ranks(work, count=2, timeout=30):
    """What `work(rank)` returns on each rank, or None for one that gave nothing."""
    context = multiprocessing.get_context("fork")

    def serve(rank, folder, sender):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store, limit = dist.FileStore(f"{folder}/store", count), datetime.timedelta(seconds=timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=limit)
        sender.send(work(rank))

    with tempfile.TemporaryDirectory() as folder:
        processes, receivers, results = [], [], []
        for rank in range(count):
            receiver, sender = context.Pipe(False)
            processes.append(context.Process(target=serve, args=(rank, folder, sender)))
            processes[-1].start()
            sender.close()
            receivers.append(receiver)
        try:
            for receiver in receivers:
                try:
                    results.append(receiver.recv() if receiver.poll(300) else None)
                except EOFError:
                    results.append(None)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results
