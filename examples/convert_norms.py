"""Convert the norms of a pretrained ResNet-18 and DistilGPT2, and see how far their outputs move.

pip install transformers
python examples/convert_norms.py [--device cuda] [--dtype float16]

The first run downloads about 400 MB from Hugging Face.
"""

import argparse
import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import qcomm

RESNET, GPT = "timm/resnet18.a1_in1k", "distilbert/distilgpt2"
TEXT = "A norm divides by the spread of its input, so it has to know that spread precisely."


class Residual(nn.Module):
    """Two convolutions and a shortcut, under the names that the checkpoint uses."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = convolution(before, after, 3, stride)
        self.conv2, self.bn2 = convolution(after, after, 3, 1)
        self.downsample = convolution(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(x)).relu()


def convolution(before: int, after: int, size: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(before, after, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


def resnet18() -> nn.Module:
    model = nn.Sequential()
    model.conv1, model.bn1 = convolution(3, 64, 7, 2)
    model.shrink = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, padding=1))
    for stage, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        blocks = nn.Sequential(Residual(before, after), Residual(after, after))
        model.add_module(f"layer{stage}", blocks)
    model.average = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.fc = nn.Linear(512, 1000)
    model.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def report(
    title: str,
    model: nn.Module,
    logits: Callable[[nn.Module, torch.dtype], Tensor],
    dtype: torch.dtype,
) -> None:
    """Compare three variants of an fp32 model with the model itself."""
    name = str(dtype).removeprefix("torch.")
    variants = {
        "convert(model)": (qcomm.norm.convert, torch.float32),
        f"convert(model, {name})": (lambda copied: qcomm.norm.convert(copied, dtype), dtype),
        f"model.to({name})": (lambda copied: copied.to(dtype), dtype),
    }
    baseline = logits(model, torch.float32)
    print(f"{title}: logits reach {baseline.abs().max():.1f}")
    print(f"  {'':26}{'largest move':>14}{'rms move':>12}{'same top-1':>12}")
    for label, (change, input_dtype) in variants.items():
        moved = logits(change(copy.deepcopy(model)), input_dtype).float()
        error = moved - baseline
        same = (moved.argmax(-1) == baseline.argmax(-1)).float().mean()
        print(
            f"  {label:26}{error.abs().max():14.1e}{error.square().mean().sqrt():12.1e}{same:12.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    args = parser.parse_args()
    device, dtype = args.device, getattr(torch, args.dtype)

    torch.manual_seed(0)
    blobs = F.interpolate(torch.randn(2, 3, 12, 12), size=128, mode="bicubic")  # stand-in pictures
    images = blobs.to(device, memory_format=torch.channels_last)
    resnet = resnet18().to(device).eval()
    report("ResNet-18, channels-last", resnet, lambda model, to: model(images.to(to)), dtype)

    tokens = AutoTokenizer.from_pretrained(GPT)(TEXT, return_tensors="pt").input_ids.to(device)
    gpt = AutoModelForCausalLM.from_pretrained(GPT, dtype=torch.float32).to(device).eval()
    report("DistilGPT2", gpt, lambda model, _: model(tokens).logits, dtype)


if __name__ == "__main__":
    main()
