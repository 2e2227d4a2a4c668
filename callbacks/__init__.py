"""Lightning callbacks for predictions, scores, checkpoints, TensorBoard samples, progress and throughput."""
