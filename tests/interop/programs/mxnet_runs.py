"""Trains with MXNet's three APIs, with and without Steptape.

Each run leaves MXNet's own values in NAME.npz, under "STEP/TENSOR", and a recorded one its trace in NAME.
"""

import contextlib
import copy
import json
import pickle
import threading
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

import steptape
import steptape.mxnet
from steptape.mxnet import _passes

BATCHES = [8, 8, 3, 3, 12, 12]
facts = {}


class Run:
    def __init__(self, name, **options):
        self.name, self.options, self.values = name, {"keep": "*", "strict": True} | options, {}
        mx.random.seed(1)
        np.random.seed(1)

    @contextlib.contextmanager
    def recording(self, *arguments):
        if self.name.endswith("bare"):
            yield None
        else:
            with steptape.mxnet.record(self.name, *arguments, **self.options) as rec:
                yield rec
            facts[f"{self.name}.faults"] = rec.stats.faults
        np.savez(self.name, **self.values)

    def note(self, step, arrays, suffix=""):
        self.values |= {f"{step}/{name}{suffix}": array.asnumpy() for name, array in arrays.items()}


def batch(step, size):
    random = np.random.RandomState(step)
    return random.randn(size, 2, 4, 4), random.randint(0, 3, size)


def network():
    with mx.name.NameManager():
        conv = mx.sym.Convolution(mx.sym.var("data"), num_filter=16, kernel=(3, 3), name="conv")
        act = mx.sym.Activation(mx.sym.BatchNorm(conv, fix_gamma=False, name="bn"), act_type="relu", name="act")
        halves = mx.sym.split(act + conv, num_outputs=2, name="halves")
        flat = mx.sym.Flatten(halves[0] * halves[1], name="flat")
        tied = {"weight": mx.sym.var("tied_weight"), "no_bias": True, "num_hidden": 32}
        twice = mx.sym.FullyConnected(mx.sym.FullyConnected(flat, name="once", **tied), name="twice", **tied)
        merged = mx.sym.tanh(twice, name="tanh") + mx.sym.tanh(twice, name="tanh_again")
        return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(merged, num_hidden=3, name="fc"), name="softmax")


def bind(symbol, **options):
    executor = symbol.simple_bind(mx.cpu(), data=(BATCHES[0], 2, 4, 4), **options)
    weights = {name: array for name, array in executor.arg_dict.items() if name not in ("data", "softmax_label")}
    for array in weights.values():
        array[:] = np.random.randn(*array.shape) * 0.2
    return executor, weights


def inner_outputs(symbol, arguments):
    """From another executor, which has every op's outputs as its own."""
    internals = symbol.get_internals()
    twin = internals.simple_bind(mx.cpu(), data=arguments["data"].shape)
    twin.forward(is_train=True, **arguments)
    named = zip(internals.list_outputs(), twin.outputs, strict=True)
    return {
        name.replace("_output1", ":1").removesuffix("_output0").removesuffix("_output"): array
        for name, array in named
        if "_output" in name and name != "tanh_again_output"
    }


def train_executor(name, rate=0.05, poison=None, monitor=None, **options):
    run, symbol = Run(name, **options), network()
    executor, weights = bind(symbol)
    updater = mx.optimizer.get_updater(mx.optimizer.SGD(learning_rate=rate, momentum=0.9))
    run.note("initial", weights | executor.aux_dict)
    if monitor:
        executor.set_monitor_callback(monitor)
    first = executor  # It keeps that monitor alive.
    with run.recording(executor, updater):
        for step, size in enumerate(BATCHES[:4] if monitor else BATCHES):
            if size != executor.arg_dict["data"].shape[0]:
                executor = executor.reshape(allow_up_sizing=True, data=(size, 2, 4, 4), softmax_label=(size,))
            data, label = batch(step, size)
            data[0, 0, 0, 0] = np.nan if step == poison else 0
            executor.arg_dict["softmax_label"][:] = label
            executor.forward(is_train=True, data=data)
            executor.backward()
            run.note(step, inner_outputs(symbol, executor.arg_dict) | {"softmax": executor.outputs[0]})
            run.note(step, {key: executor.grad_dict[key] for key in weights}, ".grad")
            for key in weights:
                updater(key, executor.grad_dict[key], executor.arg_dict[key])
            run.note(step, executor.arg_dict | executor.aux_dict)
            run.note(step, updater.states, ".opt.0")
    return first, executor


def infer_with_reshapes(name, sizes):
    run = Run(name, inputs="x")
    symbol = mx.sym.dot(mx.sym.var("x"), mx.sym.var("fc_weight", shape=(512, 512)), name="fc")
    executor = symbol.simple_bind(mx.cpu(), x=(4, 512), grad_req="null")
    executor.arg_dict["fc_weight"][:] = np.random.randn(512, 512)
    with run.recording(executor):
        for step, size in enumerate(sizes):
            executor = executor.reshape(allow_up_sizing=True, x=(size, 512))
            run.note(step, {"fc": executor.forward(x=mx.nd.ones((size, 512)))[0]} | executor.arg_dict)


def infer_fused(name):
    run = Run(name)
    executor, _ = bind(network(), grad_req="null")
    executor.aux_dict["bn_moving_var"][:] = 1
    with run.recording(executor):
        run.note(0, {"softmax": executor.forward(data=batch(0, 8)[0])[0]})


def differentiate_root(name):
    run = Run(name)
    symbol = mx.sym.sqrt(mx.sym.var("w") * mx.sym.var("data"), name="root")
    arguments, gradients = {"w": mx.nd.ones(2), "data": mx.nd.array([0, 4])}, {"w": mx.nd.zeros(2)}
    executor = symbol.bind(mx.cpu(), arguments, gradients)
    with run.recording(executor):
        executor.forward(is_train=True)
        executor.backward(mx.nd.array([1, 2]))
        run.note(0, gradients, ".grad")


def fit_module(name):
    run, module = Run(name), mx.mod.Module(network())
    data, label = batch(0, 16)

    def note(progress):
        weights, state = module.get_params()
        run.note(progress.epoch * 2 + progress.nbatch, weights | state | {"softmax": module.get_outputs()[0]})

    with run.recording(module):
        training, held_out = mx.io.NDArrayIter(data, label, 8), mx.io.NDArrayIter(data, label, 2)
        module.fit(training, held_out, num_epoch=2, batch_end_callback=note, optimizer_params={"momentum": 0.9})


class Net(gluon.HybridBlock):
    def __init__(self):
        super().__init__(prefix="net_")
        with self.name_scope():
            self.conv = gluon.nn.Conv2D(16, 3)
            self.norm = gluon.nn.BatchNorm()
            self.drop = gluon.nn.Dropout(0.25)
            self.head = gluon.nn.Dense(3)

    def hybrid_forward(self, F, x):
        x = self.conv(x)
        return self.head(self.drop(x + F.relu(self.norm(x))))


def train_gluon(name, hybrid=None, poison=None, **options):
    run, net, loss_of = Run(name, **options), Net(), gluon.loss.SoftmaxCrossEntropyLoss()
    net.initialize()
    if hybrid is not None:
        net.hybridize(**hybrid)
    trainer = gluon.Trainer(net.collect_params(), "adam")
    parameters = net._collect_params_with_prefix()

    def train(step):
        data, label = map(mx.nd.array, batch(step, BATCHES[step]))
        if step == poison:
            net.norm.gamma.data()[0] = np.inf
        with autograd.record():
            output = net(data)
            loss = loss_of(output, label)
        if step == 0:
            run.note("initial", {"head.weight": net.head.weight.data(), "norm.running_var": mx.nd.ones(16)})
        loss.backward()
        run.note(step, {"input.0": data, "input.1": label, "Net": output, "loss": loss})
        run.note(step, {key: p.grad() for key, p in parameters.items() if p.grad_req != "null"}, ".grad")
        trainer.step(len(data))
        run.note(step, {key: parameter.data() for key, parameter in parameters.items()})
        mean, variance = trainer._updaters[0].states[trainer._param2idx[net.conv.weight.name]]
        run.note(step, {"conv.weight.opt.0": mean, "conv.weight.opt.1": variance})
        return loss

    with run.recording({"": net, "loss": loss_of}, trainer) as rec:
        for step in range(4):
            loss = train(step)
            if rec:
                rec.log("mean_loss", loss.mean())
            if step == 1:
                net(mx.nd.ones((1, 2, 4, 4)))
        if hybrid is None:
            for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
                twin(mx.nd.ones((5, 2, 4, 4)))
    run.values.clear()
    train(4)
    facts[f"{name}.after"] = run.values["4/head.weight"].tobytes().hex()
    facts[f"{name}.hooks"] = sum(len(b._forward_hooks) + len(b._forward_pre_hooks) for b in (net, net.conv, loss_of))


def fail_inside_mxnet(name):
    """The sampler finds its argument wrong only once it runs, on another thread."""
    run, net = Run(name, strict=False), gluon.nn.Lambda(lambda scale: mx.nd.random.normal(0, scale.asscalar()))
    with run.recording(net):
        facts[f"{name}.raised"] = error_of(lambda: net(mx.nd.array([-1])).asnumpy())
        run.note(1, {"Lambda": net(mx.nd.array([1]))})


def train_with_gaps(name):
    """Two recordings at once, closed out of order. The first has a pause, a sparse gradient and a second thread."""
    net = gluon.nn.Embedding(9, 2, sparse_grad=True)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    first, second = (steptape.mxnet.record(path, net, trainer) for path in (name, f"{name}-second"))
    for step in range(4):
        first.pause() if step == 1 else first.resume()
        with autograd.record():
            output = net(mx.nd.array([step]))
        autograd.backward(output)
        trainer.step(1)
    thread = threading.Thread(target=net, args=[mx.nd.array([0])])
    thread.start()
    thread.join()
    first.close()
    second.close()
    facts[f"{name}.faults"] = first.stats.faults


def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return None


@contextlib.contextmanager
def adapter_raising(error):
    def fail(*_):
        raise error

    original, _passes.Pass._record = _passes.Pass._record, fail
    yield
    _passes.Pass._record = original


def methods():
    owners = (mx.executor.Executor, mx.mod.Module, mx.optimizer.Updater, mx.nd.NDArray, autograd)
    owners += (gluon.Trainer, gluon.HybridBlock, gluon.Parameter)
    return [value for owner in owners for value in vars(owner).values() if callable(value)]


before = methods()
for suffix in ("", "-bare"):
    train_executor("executor" + suffix)[1].forward()  # It still runs once the recording is gone.
    fit_module("module" + suffix)
    train_gluon("plain" + suffix)
    train_gluon("hybrid" + suffix, hybrid={})
    train_gluon("static" + suffix, hybrid={"static_alloc": True, "static_shape": True})
train_executor("executor-again")
train_executor("executor-faster", rate=0.1)
train_executor("executor-nan", poison=3)
train_executor("executor-sampled", every=2)
train_gluon("plain-inf", poison=2)
train_gluon("hybrid-again", hybrid={})
infer_with_reshapes("inference", [4, 2, 2, 6, 6])
infer_fused("fused")
differentiate_root("root")
fail_inside_mxnet("failing")
train_with_gaps("gaps")

monitored = []
train_executor("executor-monitored", monitor=lambda name, _: monitored.append(name.decode()))
facts["monitored"] = monitored.count("fc_output")
facts["stopped"] = error_of(train_executor, "executor-stopped", poison=3, trigger="nan", on_trigger="stop")
with adapter_raising(KeyError("a bug")):
    train_executor("executor-faulty", strict=False)
    facts["strict"] = error_of(train_executor, "executor-strict")
with adapter_raising(KeyboardInterrupt()):
    facts["interrupted"] = error_of(train_executor, "executor-interrupted", strict=False)
facts["refused"] = [
    error_of(steptape.mxnet.record, "refused", network()),
    error_of(steptape.mxnet.record, "refused", bind(network())[0], inputs="date"),
    error_of(steptape.mxnet.record, "refused", Net(), mx.optimizer.SGD()),
]
facts["restored"] = methods() == before
Path("facts.json").write_text(json.dumps(facts))
