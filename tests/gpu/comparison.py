"""`compare` on a GPU's own attention kernels, which have no float64."""

import torch
from torch import nn

import steptape


class Attention(nn.Module):
    def __init__(self, is_fused, scale=0.125):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.is_fused, self.scale = nn.Linear(128, 384), is_fused, scale

    def forward(self, x):
        q, k, v = (part.unflatten(2, (2, 64)).transpose(1, 2) for part in self.project(x).chunk(3, 2))
        if self.is_fused:
            return nn.functional.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return (q @ k.mT * self.scale).softmax(3) @ v


def fused_attention(machine):
    x = torch.randn(2, 32, 128, device=machine.device)

    def recorded(model, dtype):
        with machine.record(model.to(machine.device, dtype), rerunnable=True) as recording:
            model(x.to(dtype)).float().square().mean().backward()
        return recording.path

    reference = recorded(Attention(is_fused=False), torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        report = steptape.compare(reference, recorded(Attention(is_fused=True), dtype))
        assert report.verdict == "equivalent", report
    report = steptape.compare(reference, recorded(Attention(is_fused=True, scale=0.1251), torch.bfloat16))
    assert (report.verdict, "attention" in report.suspects.b[0].op_type) == ("different", True), report
