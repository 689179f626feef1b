"""The orders of passes and messages, and two passes that take turns."""

import contextlib
from collections import deque
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from torch.distributed.pipelining.schedules import ScheduleDualPipeV

from benchmarks import pipeline
from mindspeed_adapter.ops.deferred import deferring
from mindspeed_adapter.ops.linear import add_product
from mindspeed_adapter.parallel import turns
from mindspeed_adapter.parallel.schedules import Message, Schedule


def schedules():
    for ranks, count, on in product((2, 3, 4, 5), (1, 2, 5, 7, 8, 16), (False, True)):
        for splits, overlaps in product((False, True), repeat=2):
            yield Schedule(ranks, count, splits=splits, overlaps=overlaps, forward_only=on)
        for chunks, group in product((1, 2, 3), (ranks, ranks + 1, 2 * ranks + 1)):
            yield Schedule(ranks, count, chunks, group, forward_only=on)


def finishes(programs, stages):
    """On the strictest link: a rank does one thing at a time, and a message needs both its ends."""
    queues, held = [deque(each) for each in programs], [set() for _ in programs]
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            if not queue:
                continue
            if not isinstance(item := queue[0], Message):
                for action in (x for x in queue.popleft() if x.kind != "W"):
                    if action.input[:2] not in ((False, 0), (True, stages - 1)):
                        held[rank].remove(action.input)
                    held[rank].add(action.output)
            elif item.source == rank and queues[item.target] and queues[item.target][0] == item:
                held[rank].remove(queue.popleft().name)
                held[item.target].add(queues[item.target].popleft().name)
        if left == sum(map(len, queues)):
            return False
    return True


@pytest.mark.parametrize("posts_early", [True, False])
def test_every_pass_runs_once_and_no_rank_waits_for_ever(posts_early):
    for each in schedules():
        programs = [each.program(rank, posts_early) for rank in range(each.ranks)]
        assert finishes(programs, each.ranks * each.chunks), each
        actions = [x for one in programs for s in one if not isinstance(s, Message) for x in s]
        every = list(product(range(each.ranks * each.chunks), range(each.microbatches)))
        forward, backward, split, rest = (
            sorted(x[1:] for x in actions if x.kind in kinds) for kinds in ("F", "BI", "I", "W")
        )
        assert (forward, backward, split) == (every, [] if each.forward_only else every, rest), each


def test_messages_that_cross_are_seen():
    programs = [Schedule(2, 4).program(rank) for rank in range(2)]
    assert finishes(programs, 4)
    first, second = [n for n, item in enumerate(programs[0]) if isinstance(item, Message)][:2]
    programs[0].insert(second, programs[0].pop(first))
    assert not finishes(programs, 4)


@pytest.mark.parametrize(("ranks", "count"), [(2, 4), (3, 9), (4, 16)])
def test_the_passes_come_in_the_order_of_torchs_dualpipev(ranks, count):
    theirs = SimpleNamespace(pp_group_size=ranks, _n_microbatches=count)
    for rank in range(ranks):
        steps = ScheduleDualPipeV._calculate_single_rank_operations(theirs, rank)
        wanted = [
            (x.computation_type.name != "FORWARD", x.stage_index, x.microbatch_index)
            for step in steps
            for x in step.sub_actions or [step]
            if x.computation_type.name != "BACKWARD_WEIGHT"
        ]
        assert [x.input for (x,) in Schedule(ranks, count).steps(rank)] == wanted


@pytest.mark.parametrize(("ranks", "count", "group"), [(2, 4, 2), (2, 5, 3), (3, 11, 4)])
def test_1f1b_takes_the_micro_batches_in_megatrons_order(ranks, count, group):
    actions = (x for (x,) in Schedule(ranks, count, 2, group).steps(0) if x.kind == "F")
    assert [(x.microbatch, x.stage // ranks) for x in actions] == get_schedule_table(
        count, 2, group
    )


@pytest.mark.parametrize(("ranks", "chunks"), [(2, 2), (4, 2), (4, 3), (8, 2)])
def test_a_bubble_keeps_one_model_of_activations(ranks, chunks):
    schedule = Schedule(ranks, 4 * ranks, chunks, group=ranks)

    def most(rank, dropped):
        held, peak = 0, 0
        for (action,) in schedule.steps(rank):
            held += (action.kind == "F") != (action[1:] in dropped)
            peak = max(peak, held)
            held -= action.kind == "B"
        return peak

    assert most(0, ()) == ranks * chunks + ranks - 1
    assert all(most(rank, schedule.recomputed(rank)) <= ranks * chunks for rank in range(ranks))
    assert not schedule.recomputed(ranks - 1)


def a_pass(log, name, pieces, fails_at=None):
    def run():
        for number in range(pieces):
            if number:
                turns.switch()
            if number == fails_at:
                raise ValueError(name)
            log.append(name)

    return run


@pytest.mark.parametrize(("forward", "backward", "order"), [(2, 4, "bfbfbb"), (3, 1, "bfff")])
def test_passes_take_turns_until_both_have_ended(forward, backward, order):
    log = []
    turns.take_turns(a_pass(log, "f", forward), a_pass(log, "b", backward), contextlib.nullcontext)
    assert "".join(log) == order


@pytest.mark.parametrize(("fails", "order"), [("f", "bfb"), ("b", "bf")])
def test_an_error_in_either_pass_stops_both(fails, order):
    log = []
    passes = (a_pass(log, name, 4, 1 if name == fails else None) for name in "fb")
    with pytest.raises(ValueError, match=fails):
        turns.take_turns(*passes, contextlib.nullcontext)
    assert "".join(log) == order and not turns._suspended


def test_only_the_named_weights_wait_and_their_operands_must_not_change():
    weight = SimpleNamespace(main_grad=torch.zeros(2, 3))
    other, grad, x = torch.zeros(2, 3), torch.ones(4, 2), torch.ones(4, 3)
    with deferring([weight]) as work:
        for total in (weight.main_grad, other, weight.main_grad):
            add_product(total, "auto", grad, x)
    assert other.eq(4).all() and not weight.main_grad.any()
    work[0]()
    assert weight.main_grad.equal(other)
    grad[0].zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        work[1]()


def test_the_replay_gives_the_formulas_for_bubbles_and_hides_what_overlaps():
    def traces(forward, backward):
        kinds = {"F": forward, "B": backward, "I": backward, "W": [(0, "end", 0)]}
        return {
            (x, kind): each for x in ("first", "middle", "last") for kind, each in kinds.items()
        }

    def replayed(name, *passes):
        return pipeline.replay(pipeline.SCHEDULES[name], traces(*passes), float("inf"))

    for name, bubble in {
        "1F1B": 3 * 6,
        "1F1B, 2 virtual stages": 3 * 3,
    }.items():
        ranks = replayed(name, [(1, "end", 0)], [(2, "end", 0)])
        assert max(x.clock for x in ranks) == pytest.approx(16 * 6 + bubble, abs=0.1), name
    trip = [(1, "start", 0), (0, "switch", 0), (0, "wait", 0), (1, "end", 0)]
    plain, overlapped = (replayed(x, trip, trip)[0] for x in ("DualPipeV", "DualPipeV, fb-overlap"))
    assert plain.waiting == pytest.approx(plain.sending)
    # Of rank 0's 21 pairs, the first two and the last three stay apart.
    assert overlapped.waiting == pytest.approx(plain.sending * (64 - 2 * 16) / 64)
