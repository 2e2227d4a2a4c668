"""Assigning sequences to micro-batches. Each function returns bins of indices, and a longer item gets its own bin."""

from collections.abc import Sequence


def _sort_longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def pack_first_fit_decreasing(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    bins: list[list[int]] = []
    remaining_capacities: list[int] = []
    for index in _sort_longest_first(lengths):
        length = lengths[index]
        bin_index = next((index for index, count in enumerate(remaining_capacities) if count >= length), None)
        if bin_index is None:
            bins.append([index])
            remaining_capacities.append(capacity - length)
        else:
            bins[bin_index].append(index)
            remaining_capacities[bin_index] -= length
    return bins


def pack_by_subset_sum(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Start each bin with the longest remaining item, and fill it as completely as the other remaining items can."""
    bins = []
    pending_indices = _sort_longest_first(lengths)
    while pending_indices:
        first_index, *pending_indices = pending_indices
        pending_lengths = [lengths[index] for index in pending_indices]
        offsets = _find_largest_subset(pending_lengths, max(capacity - lengths[first_index], 0))
        bins.append([first_index, *(pending_indices.pop(offset) for offset in offsets)])
    return bins


def _find_largest_subset(lengths: Sequence[int], max_sum: int) -> list[int]:
    """Return the descending indices of the subset with the largest sum up to `max_sum`. Earlier items are preferred."""
    # Bit s of `reachable_sums[n]` is set if a subset of the first n items has the sum s.
    reachable_sums = [1]
    bit_mask = (2 << max_sum) - 1
    for length in lengths:
        reachable_sums.append((reachable_sums[-1] | reachable_sums[-1] << length) & bit_mask)
    remaining_sum = reachable_sums[-1].bit_length() - 1
    indices = []
    for index in reversed(range(len(lengths))):
        if not reachable_sums[index] >> remaining_sum & 1:
            indices.append(index)
            remaining_sum -= lengths[index]
    return indices
