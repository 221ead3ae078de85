"""forks.py: imports vLLM once, and forks a `Trainer` for each rank of each job on its input.

It runs in vLLM's environment. A job is a line of JSON, and is answered with the ranks' exit codes.
"""

import json
import os
import sys

import trainer
import vllm.model_executor.models.llama
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.models import registry


def serve():
    """Returns only in a rank, with that rank's part of its job."""
    for line in sys.stdin:
        ranks = []
        for rank in json.loads(line):
            if not (process := os.fork()):
                return rank
            ranks.append(process)
        codes = [os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) for process in ranks]
        print("codes", json.dumps(codes), flush=True)
    sys.exit()


if __name__ == "__main__":
    # It would inspect each model's class in a new interpreter.
    registry._run_in_subprocess = lambda function: function()
    # Ranks that share memory spin as they wait, and crawl on a machine with few cores.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
    rank = serve()
    log = os.open(rank["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.environ.update(rank["variables"])
    kept_until_exit = trainer.main(*rank["arguments"])
