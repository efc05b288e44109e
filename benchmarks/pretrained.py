"""A pretrained model's predictions under the back end and in eager PyTorch.

    python benchmarks/pretrained.py

It needs `torch` and `transformers`, and downloads microsoft/resnet-50.
"""

import sys

import torch
import transformers

import tilewright as tw


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    images = torch.nn.functional.interpolate(torch.randn(8, 3, 14, 14), 224, mode="bicubic")
    exact = model(images).logits
    fast = torch.compile(model, backend="tilewright", options={"db": None})
    ours = fast(images).logits
    same = bool((ours.topk(5).indices == exact.topk(5).indices).all())
    print(tw.pytorch.explain(model, images))
    print(f"same top five: {same}; logits differ by {(ours - exact).abs().max():.1e} at most")
    sys.exit(not same)


if __name__ == "__main__":
    main()
