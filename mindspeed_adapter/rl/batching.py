"""Sharing one step's samples among data-parallel ranks, in equally many packed sequences."""

import heapq
from argparse import Namespace

Pack = list[int]  # Indices of samples.


def padded(length: int, cp: int) -> int:
    """Each sample is split into 2 x CP equal chunks."""
    return length + -length % (2 * cp if cp > 1 else 1)


def share(args: Namespace, lengths: list[int]) -> list[list[Pack]]:
    """Each data-parallel rank's packed sequences. One is empty only if the samples are too few."""
    cp, ranks = args.context_parallel_size, args.data_parallel_size
    lengths = [padded(length, cp) for length in lengths]
    if args.use_dynamic_batch_size:
        packs = first_fit(lengths, args.max_tokens_per_gpu * cp)
    else:
        indices, size = list(range(len(lengths))), args.micro_batch_size
        packs = [indices[start : start + size] for start in indices[::size]]

    def tokens(pack: Pack) -> int:
        return sum(lengths[index] for index in pack)

    multiple = ranks
    if args.virtual_pipeline_model_parallel_size:  # Its schedule takes them in such groups.
        multiple *= args.microbatch_group_size_per_vp_stage or args.pipeline_model_parallel_size
    while len(packs) % multiple:
        largest = max(packs, key=lambda pack: (len(pack) > 1, tokens(pack)))
        by_length = sorted(largest, key=lambda index: -lengths[index])
        largest[:] = by_length[0::2]
        packs.append(by_length[1::2])
    if not args.balance_data:
        return [packs[rank::ranks] for rank in range(ranks)]
    return [[packs[i] for i in own] for own in balanced(list(map(tokens, packs)), ranks)]


def first_fit(lengths: list[int], size: int) -> list[Pack]:
    """A sample longer than `size` goes alone."""
    packs: list[Pack] = []
    rooms: list[int] = []
    for index, length in enumerate(lengths):
        place = next((place for place, room in enumerate(rooms) if room >= length), len(rooms))
        if place == len(rooms):
            packs.append([])
            rooms.append(size)
        packs[place].append(index)
        rooms[place] -= length
    return packs


def balanced(weights: list[int], count: int) -> list[list[int]]:
    """`count` equally long lists of indices with similar sums, by Karmarkar-Karp differencing."""

    def entry(shares: list[tuple[int, list[int]]]) -> tuple:
        shares.sort()
        return shares[0][0] - shares[-1][0], shares  # The widest spread leaves the heap first.

    singles = sorted((weight, [index]) for index, weight in enumerate(weights))
    heap = sorted(entry(singles[at : at + count]) for at in range(0, len(singles), count))
    while len(heap) > 1:
        (_, first), (_, second) = heapq.heappop(heap), heapq.heappop(heap)
        pairs = zip(first, reversed(second), strict=True)
        heapq.heappush(heap, entry([(a + b, ours + theirs) for (a, ours), (b, theirs) in pairs]))
    return [sorted(indices) for _, indices in heap[0][1]]
