"""Prints what TensorBoard finds in a folder: for each run its scalars, histograms and images, by tag and step."""

import io
import json
import sys

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

runs = EventMultiplexer().AddRunsFromDirectory(sys.argv[1]).Reload()


def pixels(event):
    return np.array(Image.open(io.BytesIO(event.encoded_image_string))).tolist()


def contents(run, tags):
    return (
        {tag: [(each.step, each.value) for each in runs.Scalars(run, tag)] for tag in tags["scalars"]},
        {
            tag: [(each.step, vars(each.histogram_value)) for each in runs.Histograms(run, tag)]
            for tag in tags["histograms"]
        },
        {tag: [(each.step, pixels(each)) for each in runs.Images(run, tag)] for tag in tags["images"]},
    )


print(json.dumps({run: contents(run, tags) for run, tags in runs.Runs().items()}))
