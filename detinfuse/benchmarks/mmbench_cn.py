"""MMBench in Chinese."""

from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.mmbench import MmBench
from detinfuse.data.instructions import OPTION_LETTER_INSTRUCTION_CHINESE


class MmBenchCn(MmBench):
    name = "mmbench_cn"
    hub_dataset = HubDataset("lmms-lab-encoder/MMBench", "dev", "cn")
    releases = {4329: "dev of 2023-10-03"}
    instruction = OPTION_LETTER_INSTRUCTION_CHINESE
    file_patterns = ("mmbench_dev_cn_20231003*.tsv", "*_[Cc][Nn]*.tsv")
