"""User-defined text formats, optimizers and schedulers for tests, both valid and invalid ones."""

from pathlib import Path

import torch

from detinfuse import TextFormat


class ListFormat(TextFormat):
    """Lists each box's label, or only their count at `limit` 0."""

    def __init__(self, separator: str = ", "):
        self.separator = separator

    def format_objects(self, detections, limit=None):
        return f"Found {len(detections) if limit == 0 else self.separator.join(detections.labels)}"


class FormatWithoutLimit(TextFormat):
    def format_objects(self, detections):
        return ""


class FormatWithoutText(TextFormat):
    def format_objects(self, detections, limit=None):
        return list(detections.labels)


class UnpicklableFormat(ListFormat):
    def __init__(self):
        super().__init__()
        self.transform = lambda text: text


class NoisySgd(torch.optim.Optimizer):
    """Draws random numbers in each step, and has no weight decay."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad * torch.rand_like(parameter)


class SchedulerWithPath(torch.optim.lr_scheduler.ConstantLR):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.path = Path("rates.txt")
