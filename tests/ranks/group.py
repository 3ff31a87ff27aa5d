"""Real gloo ranks on loopback, set up as torchrun would."""

import datetime
import multiprocessing
import os
import tempfile

import cloudpickle
import torch.distributed as dist


def serve(work, rank, count, timeout, folder, sender):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, limit = dist.FileStore(f"{folder}/store", count), datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=limit)
    sender.send((cloudpickle.loads(work) if isinstance(work, bytes) else work)(rank))


def on_ranks(work, count=2, timeout=30, start="fork"):
    """What `work(rank)` returns on each rank, or None for one that gave nothing.

    Work with a backward pass needs `start="spawn"`, since an earlier test may have run one.
    """
    context = multiprocessing.get_context(start)
    work = work if start == "fork" else cloudpickle.dumps(work)
    with tempfile.TemporaryDirectory() as folder:
        processes, receivers, results = [], [], []
        for rank in range(count):
            receiver, sender = context.Pipe(False)
            arguments = work, rank, count, timeout, folder, sender
            processes.append(context.Process(target=serve, args=arguments))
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
