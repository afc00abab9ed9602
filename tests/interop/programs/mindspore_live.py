"""Trains small networks with and without Steptape, all in one process, because MindSpore is slow to import.

Each run leaves the trace NAME in the working directory, and in results.pickle what MindSpore itself said.
"""

import json
import os
import pickle
import traceback
from pathlib import Path
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.ops.operations import debug_ops
from mindspore.train import CheckpointConfig, ModelCheckpoint, SummaryCollector
from mindspore.train.summary import SummaryRecord

import steptape
import steptape.mindspore
from steptape.mindspore import SteptapeCallback

MODES = {"pynative": ms.PYNATIVE_MODE, "graph": ms.GRAPH_MODE}
STEPS = 4
ORIGINAL_CALL = nn.Cell.__call__
random = np.random.default_rng(0)
X, Y = random.normal(size=(STEPS, 8, 4)).astype(np.float32), random.normal(size=(STEPS, 8, 2)).astype(np.float32)


class Halves(nn.Cell):
    def construct(self, x):
        return x[:, :3], (x[:, 3:], 7)


class Net(nn.Cell):
    """Its cells are defined in another order than they run."""

    def __init__(self):
        super().__init__()
        self.head = nn.Dense(3, 2)
        self.act = nn.Tanh()
        self.norm = nn.BatchNorm1d(3)
        self.halves = Halves()
        self.stem = nn.Dense(4, 6)
        self.scalar, self.tensor = ops.ScalarSummary(), ops.TensorSummary()
        self.histogram, self.image = ops.HistogramSummary(), ops.ImageSummary()

    def construct(self, x):
        hidden = self.stem(x * 2)
        self.scalar("mean", hidden.mean())
        self.tensor("hidden", hidden)
        self.histogram("batch", x)
        self.image("picture", x.reshape(1, 1, 8, 4))
        left, rest = self.halves(hidden)
        return self.head(self.act(self.norm(left)) + rest[0])


def fresh(network_type=Net):
    ms.set_seed(1)
    network = network_type()
    return network, nn.Momentum(network.trainable_params(), 0.1, 0.9)


def dataset(x=X):
    return ms.dataset.NumpySlicesDataset((x, Y), shuffle=False, num_parallel_workers=1)


def state_of(*cells):
    return {value.name: value.asnumpy().copy() for cell in cells for value in cell.get_parameters()}


class Witness(ms.Callback):
    def __init__(self):
        self.states, self.losses = {}, {}

    def on_train_begin(self, run_context):
        self.states["initial"] = state_of(run_context.original_args().train_network)

    def on_train_step_end(self, run_context):
        run = run_context.original_args()
        self.states[run.cur_step_num - 1] = state_of(run.train_network)
        loss = run.net_outputs[0] if isinstance(run.net_outputs, tuple) else run.net_outputs
        self.losses[run.cur_step_num - 1] = float(loss)


def train(*callbacks, network_type=Net, x=X, epochs=1, **arguments):
    network, optimizer = fresh(network_type)
    witness, error = Witness(), None
    try:
        ms.Model(network, nn.MSELoss(), optimizer).train(epochs, dataset(x), [witness, *callbacks], **arguments)
    except (steptape.Error, ZeroDivisionError) as raised:
        error = type(raised).__name__
    return {"states": witness.states, "losses": witness.losses, "error": error}


def reference(states):
    """Each step's cell outputs and gradients, computed apart from the run, from the state before the step."""
    steps = []
    for step in range(STEPS):
        network, _ = fresh()
        network.set_train()
        for value in network.get_parameters():
            value.set_data(ms.Tensor(states[step - 1 if step else "initial"][value.name]))
        outputs = {}
        for name, cell in network.cells_and_names():
            cell.register_forward_hook(lambda cell, inputs, output, name=name, to=outputs: to.update({name: output}))
        weights = network.trainable_params()
        loss_of = nn.WithLossCell(network, nn.MSELoss())
        loss, gradients = ms.value_and_grad(loss_of, None, weights)(ms.Tensor(X[step]), ms.Tensor(Y[step]))
        left, (right, _) = outputs.pop("halves")
        outputs |= {"Net": outputs.pop(""), "MSELoss": loss, "halves:0": left, "halves:1": right}
        outputs |= {f"{weight.name}.grad": gradient for weight, gradient in zip(weights, gradients, strict=True)}
        steps.append({name: value.asnumpy().copy() for name, value in outputs.items()})
    return steps


def saver(folder, steps=3):
    return ModelCheckpoint("net", folder, CheckpointConfig(save_checkpoint_steps=steps))


def with_everything(name, **options):
    """Beside a SummaryCollector, whose writer processes are replaced by a list, and a ModelCheckpoint on each side."""
    collected = []
    debug_ops.SUMMARY_TENSOR_CACHE.clear()  # Or the collector is given those of earlier runs.

    def write(data):
        for plugin in ("scalar", "tensor", "histogram", "image"):
            collected.extend(
                (item["step"], plugin, item["tag"], np.array(item["value"])) for item in data.get(plugin, [])
            )

    recorder = [SteptapeCallback(name, keep="*", strict=True, **options)] if "plain" not in name else []
    with mock.patch(f"{SummaryRecord.__module__}.WriterPool") as pool:
        pool.return_value.write = write
        collector = SummaryCollector(
            f"{name}-summary", collect_freq=1, keep_default_action=False, collect_tensor_freq=1
        )
        result = train(saver(f"{name}-before", 2), *recorder, collector, saver(f"{name}-after"))
    saved = {
        str(path.resolve()): {key: value.asnumpy() for key, value in ms.load_checkpoint(str(path)).items()}
        for path in Path().glob(f"{name}-[ab]*/*.ckpt")
    }
    return result | {"collected": collected, "saved": saved}


def sunk(name, **options):
    """MindSpore's own sink loop, which it refuses on the CPU, with a stand-in for the device and its queue."""
    network, optimizer = fresh()
    model, witness, batches = ms.Model(network, nn.MSELoss(), optimizer), Witness(), iter(zip(X, Y, strict=True))

    class Device(nn.Cell):
        def __init__(self):
            super().__init__(auto_prefix=False)
            self.network = model.train_network.set_train()

        def __call__(self):
            return [self.network.compile_and_run(*map(ms.Tensor, next(batches))) for _ in range(2)][-1]

    helper = mock.MagicMock(**{"sink_size.return_value": 2, "__iter__.side_effect": lambda: iter([()])})
    model._exec_preprocess = mock.Mock(return_value=(helper, Device()))
    model._train_process = lambda epoch, data, callbacks, run, initial_epoch, valid: model._train_dataset_sink_process(
        epoch, data, callbacks, run, 2, initial_epoch, valid
    )
    model.train(2, dataset(), [witness, SteptapeCallback(name, **options)], dataset_sink_mode=True, sink_size=2)
    return {"states": witness.states, "losses": witness.losses}


def returned_gradients(name):
    network, optimizer = fresh()
    step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer, return_grad=True)
    ms.Model(step).train(1, dataset(), SteptapeCallback(name, keep="*", strict=True))


def fitted(name):
    network, optimizer = fresh()
    model = ms.Model(network, nn.MSELoss(), optimizer, metrics={"mae"})
    model.fit(2, dataset(), dataset(), callbacks=[SteptapeCallback(name, strict=True)])
    return model.eval(dataset(), [SteptapeCallback(f"{name}-eval")])


def continued(name):
    callback = SteptapeCallback(name, if_exists="error", start_step=10, strict=True)
    train(callback)
    train(callback)


class Raiser(ms.Callback):
    def __init__(self, method):
        setattr(self, method, lambda run_context: 1 / (run_context.original_args().cur_step_num - 2))


def faulty(name, **options):
    with mock.patch("steptape.mindspore._dataflow.Dataflow.sources", side_effect=KeyError("planted")):
        return train(SteptapeCallback(name, **options))


def poisoned(name, **options):
    x = X.copy()
    x[2, 0, 0] = np.nan
    return train(SteptapeCallback(name, **options), x=x)


def configured(name):
    settings = {"dump_mode": 1, "iteration": "1-2", "kernels": ["stem"], "net_name": "Net", "path": "/unused"}
    Path("dump.json").write_text(json.dumps({"common_dump_settings": settings}))
    train(SteptapeCallback(name, dump_config="dump.json", strict=True))


class Compiled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc = nn.Dense(4, 4)

    @ms.jit
    def construct(self, x):
        return self.fc(x)


class Awkward(nn.Cell):
    """It has dropout, a cell that is called twice, a compiled one and a recomputed one."""

    def __init__(self):
        super().__init__()
        self.jitted = Compiled()
        self.act = nn.Tanh()
        self.block = nn.SequentialCell(nn.Dense(4, 2), nn.Sigmoid())
        self.block.recompute()
        self.drop = nn.Dropout(p=0.5)

    def construct(self, x):
        first = self.act(self.jitted(x))
        return self.block(self.drop(self.act(first) + first))


class Listed(nn.Cell):
    def __init__(self):
        super().__init__()
        self.blocks = nn.SequentialCell(Net(), nn.Tanh())

    def construct(self, x):
        return self.blocks(x)


def own_loop(name, compiler=None):
    network, optimizer = fresh(Net if compiler is None else lambda: nn.SequentialCell(nn.Dense(4, 2), nn.Tanh()))
    network.set_train()
    loss_fn, losses = nn.MSELoss(), {}

    def loss_of(x, y):
        return loss_fn(network(x), y)

    forward = loss_of if compiler is None else ms.jit(loss_of, capture_mode=compiler)
    gradients_of = ms.value_and_grad(forward, None, optimizer.parameters)
    options = {"keep": "*", "strict": True, "enabled": "plain" not in name}
    with steptape.mindspore.record(name, [network, loss_fn], optimizer, **options) as rec:
        for x, y in zip(X, Y, strict=True):
            with rec.step():
                loss, gradients = gradients_of(ms.Tensor(x), ms.Tensor(y))
                optimizer(gradients)
                losses[len(losses)] = float(loss)
    return {"states": state_of(network, optimizer), "losses": losses}


def own_graph_loop(name):
    network, optimizer = fresh()
    train_step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer).set_train()
    with steptape.mindspore.record(name, train_step, probe_graph=True, keep="*", strict=True) as rec:
        for x, y in zip(X, Y, strict=True):
            with rec.step():
                train_step(ms.Tensor(x), ms.Tensor(y))
    return sum(len(cell._forward_hook) for _, cell in train_step.cells_and_names())


def refusals():
    errors = []
    for start in (
        lambda: SteptapeCallback("refused", kep="*"),
        lambda: steptape.mindspore.record("refused", [1]),
        lambda: steptape.mindspore.record("refused", Net(), dump_config="missing.json"),
    ):
        try:
            start()
        except (TypeError, steptape.Error) as error:
            errors.append(str(error))
    return errors


def in_bfloat16(name):
    class Cast(nn.Cell):
        def construct(self, x):
            return x.astype(ms.bfloat16).T

    network = Cast()
    x = ms.Tensor(np.array([[1.5, np.nan, 1e-40], [-0.0, 3e38, -np.inf]], np.float32))
    with steptape.mindspore.record(name, network, keep="*", strict=True) as rec, rec.step():
        output = network(x)
        rec.log("logged", output)
    return (output.astype(ms.float32).asnumpy().view(np.uint32) >> 16).astype(np.uint16)


def lazy(name):
    np.random.seed(0)
    with nn.no_init_parameters():
        network = nn.Dense(4, 2)
    with steptape.mindspore.record(name, network, keep="*", strict=True) as rec:
        untouched = network.weight.has_init
        network.init_parameters_data()
        with rec.step():
            network(ms.Tensor(X[0]))
    return untouched, network.weight.asnumpy()


results = {}


def run(name, function, *arguments, **options):
    try:
        results[name] = function(*arguments, **options)
    except Exception:
        results[name] = RuntimeError(traceback.format_exc())


def named(name, function, *arguments, **options):
    run(name, function, name, *arguments, **options)


for mode, code in MODES.items():
    ms.set_context(mode=code)
    named(f"{mode}-plain", with_everything)
    named(mode, with_everything, keep_checkpoints=True)
    named(f"{mode}-fit", fitted)
named("graph-probed", with_everything, probe_graph=True)
named("graph-returned", returned_gradients)
named("graph-loop", own_graph_loop)
named("graph-poisoned", poisoned, trigger="nan", on_trigger="stop")
run("graph-listed", train, SteptapeCallback("graph-listed", probe_graph=True, strict=True), network_type=Listed)
named("sink", sunk, keep="*", strict=True)
named("sink-every", sunk, every=2)
run("sink-refused", train, SteptapeCallback("sink-refused"), dataset_sink_mode=True, sink_size=2)

ms.set_context(mode=ms.PYNATIVE_MODE)
run("reference", lambda: reference(results["pynative-plain"]["states"]))
run("awkward-plain", train, network_type=Awkward)
run("awkward", train, SteptapeCallback("awkward", keep="*", strict=True), network_type=Awkward)
run("resumed", train, SteptapeCallback("resumed", every=2, strict=True), epochs=3, initial_epoch=2)
named("continued", continued)
for method in ("on_train_step_begin", "on_train_step_end"):
    run(method, train, SteptapeCallback(method), Raiser(method))
named("fault", faulty)
named("fault-strict", faulty, strict=True)
named("poisoned", poisoned, trigger="nan", on_trigger="stop")
named("configured", configured)
named("loop", own_loop)
for compiler in ("ast", "bytecode", "trace"):
    named(f"jit-{compiler}-plain", own_loop, compiler)
    named(f"jit-{compiler}", own_loop, compiler)
named("bfloat16", in_bfloat16)
named("lazy", lazy)
run("refusals", refusals)
run("example", exec, os.environ["EXAMPLE"], {"__name__": "example", "dataset": dataset(), "net": Net()})
results |= {"x": X, "y": Y, "restored": nn.Cell.__call__ is ORIGINAL_CALL}
Path("results.pickle").write_bytes(pickle.dumps(results))
