"""Trains LeNet on the CPU with MindSpore's dump on. Any release from 2.0 on runs it, and it needs no Steptape.

usage: mindspore_dump.py FOLDER STEPS [STEP WITH AN INF IN ITS BATCH]
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
bad_step = int(sys.argv[3]) if len(sys.argv) > 3 else None
folder.mkdir(parents=True, exist_ok=True)
settings = {"dump_mode": 0, "path": str(folder / "dump"), "net_name": "LeNet", "iteration": "all", "input_output": 0}
config = {
    "common_dump_settings": {**settings, "kernels": [], "support_device": [0], "op_debug_mode": 0},
    "e2e_dump_settings": {"enable": True, "trans_flag": True},
}
(folder / "dump.json").write_text(json.dumps(config))
os.environ["MINDSPORE_DUMP_CONFIG"] = str(folder / "dump.json")

import mindspore as ms  # noqa: E402
from mindspore import nn  # noqa: E402

ms.set_context(mode=ms.GRAPH_MODE, device_target="CPU")
random = np.random.default_rng(0)


def weights(*shape):
    return ms.Tensor((random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32))


class LeNet(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5, pad_mode="valid", weight_init=weights(6, 1, 5, 5))
        self.conv2 = nn.Conv2d(6, 16, 5, pad_mode="valid", weight_init=weights(16, 6, 5, 5))
        self.fc1 = nn.Dense(400, 120, weight_init=weights(120, 400), bias_init="zeros")
        self.fc2 = nn.Dense(120, 84, weight_init=weights(84, 120), bias_init="zeros")
        self.fc3 = nn.Dense(84, 10, weight_init=weights(10, 84), bias_init="zeros")
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(2, 2)
        self.flatten = nn.Flatten()

    def construct(self, x):
        x = self.pool(self.relu(self.conv1(x)))
        x = self.pool(self.relu(self.conv2(x)))
        return self.fc3(self.relu(self.fc2(self.relu(self.fc1(self.flatten(x))))))


network = LeNet()
loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
train = nn.TrainOneStepCell(nn.WithLossCell(network, loss), nn.Momentum(network.trainable_params(), 0.01, 0.9))
train.set_train()
losses = []
for step in range(steps):
    images = random.standard_normal((32, 1, 32, 32)).astype(np.float32)
    if step == bad_step:
        images[3, 0, 16, 16] = np.inf
    losses.append(float(train(ms.Tensor(images), ms.Tensor(random.integers(0, 10, 32).astype(np.int32))).asnumpy()))
ms.save_checkpoint(network, str(folder / "lenet.ckpt"))
(folder / "losses.json").write_text(json.dumps(losses))
