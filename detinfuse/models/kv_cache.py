"""The key-value cache for decoding prefix trees: one row for each tree, which all of its branches share."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from detinfuse.models.attention import AttentionBackend, build_attention_mask
from detinfuse.models.packing import PackedSequence

# Each row grows by at least this many slots, so that the cache is rarely copied.
MIN_CAPACITY_INCREMENT = 64
# The initial capacity allows for an answer of this many tokens on each branch.
INITIAL_SLOTS_PER_BRANCH = 3
# A static cache's capacity, and the length of a padded step, are multiples of this.
STATIC_LENGTH_MULTIPLE = 256
# A static cache with more rows has no spare rows or slots, since they could multiply its size.
MAX_PADDED_ROWS = 64
# In `StepInputs.key_positions`, a slot that the branch does not attend to.
MASKED_POSITION = -1


class StepShape(NamedTuple):
    """The sizes of a decoding step's tensors.

    Attributes:
        max_branches: The largest number of branches in one tree.
        length: The number of slots of each row that attention reads.
        is_aligned: Whether branch `i` is the only branch of row `i`, for every row.
    """

    branch_count: int
    tree_count: int
    max_branches: int
    length: int
    is_aligned: bool


class StepInputs(NamedTuple):
    """All data of a decoding step other than the keys and values. Dimension 0 of each tensor is the branch.

    Attributes:
        position_ids: Shape (branches, axes).
        branch_offsets: Each branch's index among the branches of its tree.
        slots: Where in its tree's row each branch's key and value are written.
        key_positions: Shape (branches, length): the position of each slot's token, or `MASKED_POSITION`.
    """

    token_ids: Tensor
    position_ids: Tensor
    tree_indices: Tensor
    branch_offsets: Tensor
    slots: Tensor
    key_positions: Tensor


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _round_up_length(length: int) -> int:
    return length + -length % STATIC_LENGTH_MULTIPLE


class TreeKVCache:
    """The keys and values of the active trees, in the first rows. Trees can be added and removed between steps.

    Each step appends one slot for each branch of a tree. Branches are ordered by their tree's row.

    Args:
        is_static: Allocate spare rows and slots, and keep the storage when it is empty, so that its address rarely
            changes. A CUDA graph requires that.

    Attributes:
        lengths: The number of used slots in each active row.
        storage_version: Increases whenever the storage is reallocated.
    """

    def __init__(self, device: torch.device, is_static: bool = False) -> None:
        self.device = device
        self.is_static = is_static
        self.lengths: list[int] = []
        self.storage_version = 0
        # Each of shape (2, rows, key heads, capacity, head size): the keys, then the values.
        self._layers: list[Tensor] = []
        self._row_count = 0
        self._capacity = 0
        self._branch_counts: list[int] = []
        # As in `StepInputs`, but `_key_positions` has the shape (branches, capacity).
        self._position_ids = torch.empty(0)
        self._key_positions = torch.empty(0)

    def add_trees(self, sequences: Sequence[PackedSequence]) -> range:
        """Append a branch for each of the `logit_indices` of `sequences`, and return the rows for the prefill."""
        rows = range(len(self.lengths), len(self.lengths) + len(sequences))
        lengths = self.lengths + [len(sequence.input_ids) for sequence in sequences]
        branch_counts = self._branch_counts + [len(sequence.logit_indices) for sequence in sequences]
        sizes = zip(lengths, branch_counts, strict=True)
        capacity = max(length + INITIAL_SLOTS_PER_BRANCH * branch_count for length, branch_count in sizes)
        if rows.stop > self._row_count or capacity > self._capacity:
            self._reallocate_storage(rows.stop, capacity + (MIN_CAPACITY_INCREMENT if self.lengths else 0))
        else:
            # The mask does not hide a NaN that an earlier tree left in its row.
            for layer in self._layers:
                layer[:, rows.start : rows.stop].zero_()

        last_position_ids = [sequence.position_ids[:, sequence.logit_indices] for sequence in sequences]
        position_ids = torch.cat(last_position_ids, 1).t().to(self.device)
        key_positions = torch.cat([self._build_key_positions(sequence) for sequence in sequences]).to(self.device)
        if self.lengths:
            position_ids = torch.cat([self._position_ids, position_ids])
            key_positions = torch.cat([self._key_positions, key_positions])
        self._position_ids = position_ids
        self._key_positions = key_positions
        self._index_branches(lengths, branch_counts)
        return rows

    def _build_key_positions(self, sequence: PackedSequence) -> Tensor:
        is_visible = build_attention_mask(sequence, sequence.logit_indices)
        return self._pad_to_capacity(sequence.position_ids[0].int().where(is_visible, MASKED_POSITION))

    def _pad_to_capacity(self, key_positions: Tensor) -> Tensor:
        return pad(key_positions, (0, self._capacity - key_positions.shape[1]), value=MASKED_POSITION)

    def _index_branches(self, lengths: list[int], branch_counts: list[int]) -> None:
        """Set each row's length and number of branches, and copy the branches' indices to the device."""
        self.lengths = lengths
        self._branch_counts = branch_counts
        # The slot is one stride before the next free one, since `advance_step` adds the stride.
        indices = [
            (row, offset, stride, lengths[row] + offset - stride)
            for row, stride in enumerate(branch_counts)
            for offset in range(stride)
        ]
        on_device = torch.tensor(indices).t().contiguous().to(self.device)
        self._tree_indices, self._branch_offsets, self._slot_strides, self._slots = on_device

    def _reallocate_storage(self, row_count: int, capacity: int) -> None:
        """Copy the active rows to new storage, one layer at a time, so that both are never in memory in full."""
        is_padded = self.is_static and row_count <= MAX_PADDED_ROWS
        self._row_count = _round_up_to_power_of_two(row_count) if is_padded else row_count
        self._capacity = _round_up_length(capacity) if is_padded else capacity
        self.storage_version += 1
        if not self.lengths:
            self._layers.clear()
            return
        length = max(self.lengths)
        padding = (0, 0, 0, self._capacity - length, 0, 0, 0, self._row_count - len(self.lengths))
        for layer_index, layer in enumerate(self._layers):
            self._layers[layer_index] = pad(layer[:, : len(self.lengths), :, :length], padding).contiguous()
        self._key_positions = self._pad_to_capacity(self._key_positions[:, :length])

    def keep_branches(self, is_active: Sequence[bool]) -> list[int]:
        """Drop the inactive branches, and the trees that have none left. The last trees move to the freed rows.

        Returns:
            The previous index of each remaining branch, in the branches' new order.
        """
        branch_rows = [row for row, branch_count in enumerate(self._branch_counts) for _ in range(branch_count)]
        branch_indices = [index for index in range(len(branch_rows)) if is_active[index]]
        branch_counts = Counter(branch_rows[index] for index in branch_indices)
        if not branch_counts:
            self.lengths = []
            self._branch_counts = []
            if not self.is_static:
                self._reallocate_storage(0, 0)
            return []

        tree_count = len(branch_counts)
        freed_rows = [row for row in range(tree_count) if row not in branch_counts]
        moved_rows = [row for row in branch_counts if row >= tree_count]
        new_rows = {row: row for row in branch_counts} | dict(zip(moved_rows, freed_rows, strict=True))
        for layer in self._layers:
            for row in moved_rows:
                layer[:, new_rows[row]].copy_(layer[:, row])
        branch_indices.sort(key=lambda index: new_rows[branch_rows[index]])
        on_device = torch.tensor(branch_indices).to(self.device)
        self._position_ids = self._position_ids[on_device]
        self._key_positions = self._key_positions[on_device]
        old_rows = sorted(new_rows, key=new_rows.__getitem__)
        self._index_branches([self.lengths[row] for row in old_rows], [branch_counts[row] for row in old_rows])
        return branch_indices

    def advance_step(self, token_ids: Tensor) -> StepInputs:
        """Allocate the slot and the position of each branch's next token. This copies nothing to or from the host."""
        lengths = [length + count for length, count in zip(self.lengths, self._branch_counts, strict=True)]
        if max(lengths) > self._capacity:
            increment = max(MIN_CAPACITY_INCREMENT, self._capacity // 4)
            self._reallocate_storage(len(lengths), max(*lengths, self._capacity + increment))
        self.lengths = lengths
        self._slots = self._slots + self._slot_strides
        self._position_ids = self._position_ids + 1
        self._key_positions.scatter_(1, self._slots[:, None], self._position_ids[:, :1].int())
        indices = self._tree_indices, self._branch_offsets, self._slots
        return StepInputs(token_ids, self._position_ids, *indices, self._key_positions)

    def get_step_shape(self) -> StepShape:
        """Return the exact shape of the current step."""
        max_branches = max(self._branch_counts)
        return StepShape(
            sum(self._branch_counts), len(self.lengths), max_branches, max(self.lengths), max_branches == 1
        )

    def get_padded_step_shape(self) -> StepShape:
        """Return the shape of a static cache's current step, rounded up so that it is the same for many steps."""
        shape = self.get_step_shape()
        counts = map(_round_up_to_power_of_two, (shape.branch_count, shape.tree_count, shape.max_branches))
        branch_count, tree_count, max_branches = counts
        length = min(_round_up_length(shape.length), self._capacity)
        return StepShape(branch_count, min(tree_count, self._row_count), max_branches, length, branch_count == 1)

    def write_layer(self, layer_index: int, tree_indices: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Store `key` and `value`, of shape (1, key heads, tokens, head size), at each token's tree and slot."""
        if layer_index == len(self._layers):
            self._layers.append(key.new_zeros(2, self._row_count, key.shape[1], self._capacity, key.shape[3]))
        self._layers[layer_index][:, tree_indices, :, slots] = torch.cat((key, value)).permute(2, 0, 1, 3)

    def read_layer(self, layer_index: int, shape: StepShape) -> Tensor:
        """Return a view of the keys and values, in shape (2, trees, key heads, length, head size)."""
        return self._layers[layer_index][:, : shape.tree_count, :, : shape.length]

    def get_slots(self, tree_indices: list[int]) -> tuple[Tensor, Tensor]:
        """Return the tree index and the slot of each token of these trees, as `write_layer` takes them."""
        lengths = [self.lengths[index] for index in tree_indices]
        token_tree_indices = torch.tensor(tree_indices).repeat_interleave(torch.tensor(lengths))
        slots = torch.cat([torch.arange(length) for length in lengths])
        return token_tree_indices.to(self.device), slots.to(self.device)

    def copy_prefix(self, tree_index: int, length: int) -> list[Tensor]:
        """Return each layer's keys and values of a tree's first tokens, in shape (2, key heads, length, head size)."""
        return [layer[:, tree_index, :, :length].clone() for layer in self._layers]


class StepAttention:
    """The attention backend of one decoding step. Its operations depend only on `shape`, and not on any value.

    A branch may occur several times in `inputs`, as padding. It then writes the same key to the same slot.
    """

    def __init__(self, cache: TreeKVCache, inputs: StepInputs, shape: StepShape) -> None:
        self._cache = cache
        self._inputs = inputs
        self._shape = shape
        self._masks: dict[int | None, Tensor] = {}

    def _get_mask(self, window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        """Return the additive mask, of shape (trees, 1, group size * max branches, length)."""
        if window not in self._masks:
            inputs = self._inputs
            shape = self._shape
            key_positions = inputs.key_positions[:, : shape.length]
            is_visible = key_positions != MASKED_POSITION
            if window:
                is_visible = is_visible & (key_positions > inputs.position_ids[:, :1] - window)
            # Trees with fewer branches are padded with unmasked queries, whose outputs are discarded.
            mask = is_visible.new_ones(shape.tree_count, shape.max_branches, shape.length)
            mask[inputs.tree_indices, inputs.branch_offsets] = is_visible
            self._masks[window] = mask.to(dtype).log().repeat(1, group_size, 1)[:, None]
        return self._masks[window]

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        tree_indices = self._inputs.tree_indices
        self._cache.write_layer(layer_index, tree_indices, self._inputs.slots, key, value)
        keys, values = self._cache.read_layer(layer_index, self._shape)
        key_head_count = key.shape[1]
        group_size = query.shape[1] // key_head_count
        mask = self._get_mask(window, group_size, query.dtype)
        # Query heads that share a key head become additional queries of that head, so the cache is read once.
        # Shape (branches, key heads, group size, head size).
        branch_queries = query[0].transpose(0, 1).unflatten(1, (key_head_count, -1))
        if self._shape.is_aligned:
            output = scaled_dot_product_attention(branch_queries, keys, values, mask, scale=scale)
        else:
            branch_offsets = self._inputs.branch_offsets
            max_branches = self._shape.max_branches
            queries = query.new_zeros(len(keys), key_head_count, group_size, max_branches, query.shape[3])
            queries[tree_indices, :, :, branch_offsets] = branch_queries
            output = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask, scale=scale)
            output = output.unflatten(2, (group_size, max_branches))[tree_indices, :, :, branch_offsets]
        return output.flatten(1, 2).transpose(0, 1)[None]


class PrefillAttention:
    """Wraps `backend` for the prefill of the trees at `tree_indices`, and writes their keys and values to `cache`."""

    def __init__(self, cache: TreeKVCache, tree_indices: list[int], backend: AttentionBackend) -> None:
        self._cache = cache
        self._backend = backend
        self._slots = cache.get_slots(tree_indices)

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self._cache.write_layer(layer_index, *self._slots, key, value)
        return self._backend.compute_attention(layer_index, query, key, value, scale, window)
