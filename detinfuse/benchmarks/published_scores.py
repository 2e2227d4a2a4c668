"""The scores that the paper reports in its Tables 1 to 5 and 8 to 15. None of them was measured with detinfuse.

MME is perception plus cognition. Table 15 gives cognition alone, so its rows have no MME.
"""

TABLE_4_BENCHMARKS = ("vqav2", "gqa_star", "textvqa", "pope", "mme", "mmbench", "mmbench_cn", "mm_vet", "seed")


def _build_score_table(rows: dict[str, tuple[float | None, ...]]) -> dict[str, dict[str, float]]:
    """Convert each model's tuple, in the order of `TABLE_4_BENCHMARKS`, to a dict without its missing scores."""
    return {
        name: {column: value for column, value in zip(TABLE_4_BENCHMARKS, values, strict=True) if value is not None}
        for name, values in rows.items()
    }


TABLE_4 = _build_score_table(
    {
        "BLIP-2": (41.0, 41.0, 42.5, 85.3, 1583.8, None, None, 22.4, 46.4),
        "InstructBLIP": (75.3, 64.3, 50.7, 78.9, 1504.6, 34.5, 15.5, 25.6, 43.6),
        "Qwen-VL": (78.8, 74.8, 63.8, 78.1, 1667.0, 38.2, 7.4, 38.2, 56.3),
        "Qwen-VL-Chat": (78.2, 77.9, 61.5, 79.2, 1848.2, 60.6, 56.7, 41.5, 58.2),
        "SPHINX": (78.1, 80.4, 51.6, 80.7, 1798.3, 66.9, 56.2, 36.0, 69.1),
        "LLaVA-1.5-7B": (78.5, 79.6, 58.2, 85.9, 1866.4, 64.3, 58.3, 30.5, 58.6),
        "RBI-7B": (78.5, 76.6, 60.0, 89.3, 1866.5, 66.2, 60.6, 31.5, 60.8),
        "FTBI-7B": (79.0, 80.1, 60.1, 88.9, 1880.5, 67.3, 60.2, 35.2, 60.8),
        "LLaVA-1.5-13B": (80.0, 81.0, 61.3, 85.9, 1826.7, 67.7, 63.6, 35.4, 61.6),
        "RBI-13B": (79.2, 78.0, 61.7, 89.2, 1900.9, 69.5, 63.2, 35.1, 62.5),
        "FTBI-13B": (80.3, 81.8, 61.8, 88.8, 1920.5, 71.4, 65.2, 38.9, 62.3),
    }
)

PUBLISHED_SCORES = TABLE_4 | _build_score_table(
    {
        "TFI-7B": (78.5, 79.2, 59.2, 89.9, 1898.0, 65.0, 57.2, 33.7, 60.6),
        "TFI-13B": (76.6, 79.0, 59.6, 88.3, 1854.6, 65.0, 57.5, 31.7, 60.7),
        "RBI-7B w/o DI": (76.4, 74.8, 56.6, 85.5, 1700.2, 65.5, 58.3, 29.0, 59.6),
        "RBI-13B w/o DI": (77.3, 76.0, 58.2, 83.4, 1753.3, 68.5, 61.7, 30.6, 61.6),
        "TFI-7B Grounding DINO": (74.1, 72.3, None, 73.5, None, None, None, 30.9, 57.4),
        "FTBI-7B Grounding DINO": (76.3, 77.4, None, 84.6, None, None, None, 31.2, 59.9),
        "FTBI-7B-T w/o DI": (78.2, 79.0, 58.2, 86.8, 1838.0, 67.3, 60.6, 29.8, 60.3),
        "FTBI-13B-T w/o DI": (79.4, 80.7, 60.8, 87.1, 1824.4, 71.0, 63.9, 36.1, 62.8),
        "FTBI-7B w/o DI": (78.0, 78.4, 57.1, 86.0, 1745.4, 66.9, 59.7, 30.1, 60.6),
        "FTBI-13B w/o DI": (79.4, 80.0, 60.0, 85.3, 1845.7, 70.8, 64.8, 36.0, 61.7),
        "FTBI-7B-OCR": (78.3, 78.2, 60.3, 86.1, 1853.7, 66.7, 59.5, 35.1, 60.5),
        "FTBI-13B-OCR": (79.7, 80.0, 61.8, 85.4, 1924.4, 71.1, 65.0, 38.0, 61.9),
        "FTBI-7B-DINO": (79.0, 80.1, 57.1, 89.0, 1771.3, 67.2, 60.2, 31.5, 61.0),
        "FTBI-13B-DINO": (80.0, 81.8, 60.1, 89.0, 1847.6, 71.1, 65.0, 37.0, 62.3),
        "Qwen-VL-IT": (79.4, 77.8, 49.9, 85.9, 1729.5, 63.3, 57.7, 32.3, 58.9),
        "Qwen-VL-IT-TFI": (78.1, 80.9, 49.7, 89.9, 1634.7, 59.4, 52.8, 32.4, 56.7),
        "Qwen-VL-IT-RBI": (78.9, 82.2, 54.4, 89.7, 1908.3, 63.9, 57.7, 34.4, 58.9),
        "FTBI-7B-YOLOv8": (78.6, 80.4, 59.9, 87.2, 1892.5, 68.4, 62.5, 34.6, 60.2),
        "RBI-7B MLP": (77.7, None, 57.5, 86.9, None, None, None, None, None),
        "RBI-7B cross-attention": (77.2, None, 57.4, 85.9, None, None, None, None, None),
    }
)
