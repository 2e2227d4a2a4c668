"""Projectors that feed detections as embeddings instead of text: the two alternatives in the paper's Table 15.

The paper gives no sizes for them, so these are our own. Each maps shape (boxes, vector size + 4), a box's output vector
and its corners, to shape (tokens, hidden size).
"""

import torch
from torch import Tensor, nn

QUERY_COUNT = 32
CROSS_ATTENTION_SIZE = 256


def count_vector_tokens(feeding: str, box_count: int) -> int:
    """Return the number of embeddings that the projector for `detection.feeding` outputs."""
    return QUERY_COUNT if feeding == "cross_attention" else box_count


class MlpProjector(nn.Sequential):
    """Outputs one token for each box."""

    def __init__(self, vector_size: int, hidden_size: int) -> None:
        super().__init__(nn.Linear(vector_size + 4, hidden_size), nn.GELU(), nn.Linear(hidden_size, hidden_size))


class CrossAttentionProjector(nn.Module):
    """Outputs one token for each of `QUERY_COUNT` learned queries, which attend to the boxes."""

    def __init__(self, vector_size: int, hidden_size: int) -> None:
        super().__init__()
        size = CROSS_ATTENTION_SIZE
        # The attribute names are keys in saved weights. `read` and `write` are the input and output projections.
        self.queries = nn.Parameter(0.02 * torch.randn(QUERY_COUNT, size))
        self.read = nn.Linear(vector_size + 4, size)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(size, nhead=8, dim_feedforward=4 * size, dropout=0.0, activation="gelu")
            for _ in range(2)
        )
        self.write = nn.Linear(size, hidden_size)

    def forward(self, vectors: Tensor) -> Tensor:
        queries: Tensor = self.queries
        box_embeddings = self.read(vectors)
        for layer in self.layers:
            queries = layer(queries, box_embeddings)
        return self.write(queries)


DETECTION_PROJECTORS = {"mlp": MlpProjector, "cross_attention": CrossAttentionProjector}
