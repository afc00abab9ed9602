"""Other architectures, from code that knows nothing of Steptape: each healthy, and with one planted bug."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from compare.implementations import text, trained_looking
from support.comparing import assert_blames, assert_same, compare_calls

pytestmark = pytest.mark.slow
BOTH = pytest.mark.parametrize("has_bug", [False, True])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@BOTH
def test_t5_decoding_with_a_cache_in_bfloat16(tmp_path, has_bug):
    config = transformers.T5Config(vocab_size=80, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    model, source, target = trained_looking(transformers.T5ForConditionalGeneration(config)), text(2, 9), text(2, 5)
    served = copy.deepcopy(model).bfloat16()
    if has_bug:
        served.decoder.block[1].layer[1].layer_norm.variance_epsilon = 1e-5

    @torch.no_grad()
    def cached():
        encoded = served.encoder(source)
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        return [
            served(encoder_outputs=encoded, decoder_input_ids=token, cache=cache).logits for token in target.split(1, 1)
        ]

    report = compare_calls(tmp_path, lambda: model(source, decoder_input_ids=target, use_cache=False).logits, cached)
    assert_blames(report, "variance_epsilon", scope="block.1.layer.1") if has_bug else assert_same(report)


@BOTH
def test_whisper_with_eager_and_fused_attention_under_autocast(tmp_path, has_bug):
    sizes = {"vocab_size": 80, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 8}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 2, f"{part}_attention_heads": 4, f"{part}_ffn_dim": 48}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(**sizes, **tokens, attn_implementation="eager")
    model, sound = trained_looking(transformers.WhisperForConditionalGeneration(config)), torch.randn(2, 8, 24)
    fused = copy.deepcopy(model)
    fused.set_attn_implementation("sdpa")
    if has_bug:
        fused.model.encoder.layers[1].activation_fn = nn.GELU("tanh")

    def step(model, casts):
        with torch.autocast("cpu", enabled=casts):
            output = model(sound, labels=labels)
        output.loss.backward()
        return output.loss, output.logits

    labels = text(2, 6)
    report = compare_calls(tmp_path, lambda: step(model, False), lambda: step(fused, True))
    assert_blames(report, "activation_fn(", scope="encoder.layers.1") if has_bug else assert_same(report)


@BOTH
def test_a_resnet_with_folded_batch_norms(tmp_path, has_bug):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2], num_labels=10)
    model, images = transformers.ResNetForImageClassification(config), torch.randn(4, 3, 32, 32)
    for _ in range(10):
        model(images + torch.randn(3, 1, 1))
    folded = copy.deepcopy(trained_looking(model))
    for name, block in folded.named_modules():
        if hasattr(block, "normalization"):
            block.normalization.eps = 1e-3 if has_bug and name.endswith("stages.1.layers.0.layer.1") else 1e-5
            block.convolution, block.normalization = (
                fuse_conv_bn_eval(block.convolution, block.normalization),
                nn.Identity(),
            )
    folded.to(memory_format=torch.channels_last)
    report = compare_calls(tmp_path, lambda: model(images).logits, lambda: folded(images).logits)
    if has_bug:
        assert_blames(report, "self.convolution(", scope="stages.1.layers.0.layer.1")
        assert "stages.1.layers.0.layer.1.convolution.weight" in str(report)
    else:
        assert report.verdict == "equivalent", report
        assert report.gap < report.resolution < 1e-5
        assert "Only B has" in str(report)


@BOTH
def test_mixtral_with_grouped_and_looped_experts(tmp_path, has_bug):
    sizes = {"vocab_size": 80, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4)
    looped, ids = trained_looking(transformers.MixtralForCausalLM(config)), text(2, 9)
    grouped = copy.deepcopy(looped)
    looped.set_experts_implementation("eager")
    grouped.set_experts_implementation("grouped_mm")
    if has_bug:
        grouped.model.layers[1].mlp.experts.act_fn = nn.GELU()
    calls = (lambda model=model: model(ids, labels=ids).loss.backward() for model in (looped, grouped))
    report = compare_calls(tmp_path, *calls)
    assert_blames(report, "act_fn(", scope="layers.1.mlp") if has_bug else assert_same(report)


@BOTH
def test_an_lstm_against_its_cells(tmp_path, has_bug):
    fused, x = nn.LSTM(6, 10, bidirectional=True), torch.randn(7, 3, 6)
    cells = nn.ModuleList(nn.LSTMCell(6, 10) for _ in range(2))
    for cell, suffix in zip(cells, ("_l0", "_l0_reverse"), strict=True):
        cell.load_state_dict({name: getattr(fused, name + suffix) for name in cell.state_dict()})

    def unrolled(cell, sequence):
        state = None
        return torch.stack([(state := cell(row, state))[0] for row in sequence])

    def by_cells():
        backwards = unrolled(cells[1], x if has_bug else x.flip(0))
        return torch.cat([unrolled(cells[0], x), backwards.flip(0)], 2)

    def with_gradients(y):
        y.square().mean().backward()
        return y

    report = compare_calls(tmp_path, lambda: with_gradients(fused(x)[0]), lambda: with_gradients(by_cells()))
    assert_blames(report, "cell(row, state)") if has_bug else assert_same(report)


@BOTH
def test_the_fast_path_of_a_transformer_encoder(tmp_path, has_bug):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    slow, x = trained_looking(nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)), torch.randn(2, 7, 16)
    fast = copy.deepcopy(slow)
    fast.layers[1].norm_first = has_bug
    report = compare_calls(tmp_path, lambda: slow(x), lambda: torch.no_grad()(fast)(x))
    assert_blames(report, "", scope="layers.1") if has_bug else assert_same(report)


@BOTH
def test_bert_in_batches_of_other_sizes_with_right_padding(tmp_path, has_bug):
    sizes = {"vocab_size": 80, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model, ids = (
        trained_looking(transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=4))),
        text(3, 9),
    )
    lengths = [9, 4, 6]
    mask = (torch.arange(9) < torch.tensor(lengths)[:, None]).long()
    singly = lambda: [model(row[None, :length]) for row, length in zip(ids, lengths, strict=True)]  # noqa: E731
    report = compare_calls(tmp_path, singly, lambda: model(ids, attention_mask=None if has_bug else mask))
    assert_blames(report, "scaled_dot_product_attention", scope="layer.0.attention") if has_bug else assert_same(report)
