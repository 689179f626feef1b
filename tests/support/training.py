"""Launching the trainer, and reading its log."""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from mindspeed_adapter.patching import wrap
from mindspeed_adapter.training.launch import launch
from tests.support.ranks import free_port, kill_tree, run_ranks

ROOT = Path(__file__).parents[2]

TINY = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 48
    --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 4
    --train-iters 3 --lr 1e-2 --lr-decay-style constant --log-interval 1
    --eval-iters 0 --num-workers 0 --no-one-logger
"""
LLAMA = """
    --normalization RMSNorm --swiglu --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
"""


def words(*flags):
    """Flags may be given as strings of several, as lists, or as paths."""
    result = []
    for each in flags:
        if isinstance(each, str):
            result += each.split()
        else:
            result += map(str, each) if isinstance(each, list | tuple) else [str(each)]
    return result


def run_launcher(flags, main="mindspeed_adapter.training.gpt:main", is_verbose=True):
    """On one rank: do as `-m mindspeed_adapter.pretrain_gpt` does."""
    sys.argv = ["pretrain_gpt.py", *flags, *["--verbose"] * (is_verbose and ".gpt:" in main)]
    try:
        launch(main)
    except SystemExit as exit:  # --exit-interval leaves this way.
        if exit.code:
            raise


def pretrain(world_size, *flags):
    """Train on forked ranks, and return the log. Quicker than torchrun by the imports."""
    return run_ranks(world_size, run_launcher, words(*flags)).log


def losses(log):
    """Each iteration's `lm loss`, by iteration."""
    lines = re.findall(r"iteration +(\d+)/ *\d+ \|.*?lm loss: (\S+) \|", log)
    return {int(iteration): float(loss) for iteration, loss in lines}


def torchrun(ranks, *command, folders=(ROOT,), timeout=300, env=None, python=sys.executable):
    """Run real torchrun agents on loopback: one node of `ranks` ranks in each of `folders`.

    Each node has its folder as working folder, so relative paths are its own storage.
    Returns a `CompletedProcess` for each node, with all its output in `stdout`.
    """
    launcher = words(
        [python],
        f"-m torch.distributed.run --nnodes {len(folders)} --nproc-per-node {ranks}",
        f"--master-addr 127.0.0.1 --master-port {free_port()}",
    )
    environ = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    with ExitStack() as stack:
        nodes = []
        for node, folder in enumerate(folders):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            arguments = [*launcher, "--node-rank", str(node), *words(*command)]
            agent = subprocess.Popen(arguments, cwd=folder, env=environ, stdout=log, stderr=log)
            stack.callback(lambda agent=agent: agent.poll() is None and kill_tree(agent.pid))
            nodes.append((agent, log))
        done = []
        for agent, log in nodes:
            agent.wait(timeout)
            log.seek(0)
            done.append(subprocess.CompletedProcess(agent.args, agent.returncode, log.read()))
        return done


def try_each(common, variations):
    from megatron.training.training import destroy_global_state

    outcomes = []
    for flags in variations:
        message = io.StringIO()
        with contextlib.redirect_stderr(message), pytest.raises(SystemExit) as ended:
            run_launcher(common + flags)
        outcomes.append((ended.value.code, message.getvalue()))
        destroy_global_state()
    return outcomes


def logged_flops(flags, main="mindspeed_adapter.training.gpt:main"):
    """On one rank: train, and return what Megatron counts for a step."""
    counts = []

    @wrap("megatron.training.training:num_floating_point_operations", reason="A probe.")
    def record(original, *args, **kwargs):
        counts.append(original(*args, **kwargs))
        return counts[-1]

    run_launcher(flags, main)
    return counts[0]
