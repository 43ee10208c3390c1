"""The ops that only a GPU has: their plain versions, and dumps that name them."""

import dataclasses
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

from amp_guard.evidence.dump import load_dump
from amp_guard.evidence.dump_replay import replay
from amp_guard.trace import equivalents
from amp_guard.trace.calls import encode_call
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.records import TensorInfo
from tests.evidence.failures import dump_of

aten = torch.ops.aten
WIDER = ["bfloat16", "float32", "float64"]
UNKEPT = torch.empty(0)
"""Stands for a workspace, which a dump names but does not hold."""


def run(op, *args, **kwargs):
    with torch.no_grad():
        return equivalents.run(op.default, args, kwargs)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_each_version_reads_only_arguments_that_its_op_has():
    for name, function in equivalents.BY_NAME.items():
        op = (getattr(aten, name, None) or getattr(aten, f"_{name}")).default
        parameters = inspect.signature(function).parameters
        needed = {key for key, each in parameters.items() if each.default is each.empty}
        assert needed <= {argument.name for argument in op._schema.arguments}, name


@pytest.mark.parametrize(("heads", "is_causal"), [(4, False), (2, True)])
def test_attention(heads, is_causal):
    q, k, v, grad = leaves((2, 4, 5, 8), (2, heads, 5, 8), (2, heads, 5, 8), (2, 4, 5, 8))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=0.5, enable_gqa=True)
    assert_close(
        run(aten._scaled_dot_product_flash_attention, q, k, v, 0.0, is_causal, scale=0.5), out
    )
    arguments = grad, q, k, v, *[None] * 6, 0.0, is_causal, None, None
    found = run(aten._scaled_dot_product_flash_attention_backward, *arguments, scale=0.5)
    assert_close(found, torch.autograd.grad(out, (q, k, v), grad))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_fused_cells(kind):
    cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(3, 4)
    x, h, c, grad_h, grad_c = leaves((2, 3), *[(2, 4)] * 4)
    gates, biases = (x @ cell.weight_ih.T, h @ cell.weight_hh.T), (cell.bias_ih, cell.bias_hh)
    if kind == "lstm":
        expected = cell(x, (h, c))
        *found, workspace = run(aten._thnn_fused_lstm_cell, *gates, c, *biases)
        backward = aten._thnn_fused_lstm_cell_backward_impl
        of_gates, *rest = run(backward, grad_h, grad_c, c, found[1], workspace, True)
        gradients = [of_gates @ cell.weight_ih, *rest]
        true = torch.autograd.grad(expected, (x, c, cell.bias_ih), (grad_h, grad_c))
    else:
        expected = [cell(x, h)]
        *found, workspace = run(aten._thnn_fused_gru_cell, *gates, h, *biases)
        of_input, of_hidden, of_h, *rest = run(
            aten._thnn_fused_gru_cell_backward, grad_h, workspace, True
        )
        gradients = [of_input @ cell.weight_ih, of_hidden @ cell.weight_hh + of_h, *rest]
        true = torch.autograd.grad(expected, (x, h, *biases), [grad_h])
    assert_close([*found, *gradients], [*expected, *true])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        (0, nn.RNN, {"nonlinearity": "relu", "bias": False}),
        (1, nn.RNN, {"batch_first": True}),
        (2, nn.LSTM, {"bidirectional": True}),
        (2, nn.LSTM, {"proj_size": 2, "batch_first": True}),
        (3, nn.GRU, {"bidirectional": True}),
    ],
)
def test_cudnn_rnn(mode, kind, options, is_packed):
    net = kind(3, 4, 2, **options)
    layers, weights = len(net.all_weights), list(net.parameters())
    x, h, c = leaves((3, 3, 3), (layers, 3, net.proj_size or 4), (layers, 3, 4))
    given = pack_sequence([x[0], x[1, :2], x[2, :1]]) if is_packed else x
    output, states = net(given, (h, c) if mode == 2 else h)
    x, output = (given.data, output.data) if is_packed else (x, output)
    tensors = x, weights, len(weights) // layers, None, h, c if mode == 2 else None
    settings = mode, 4, net.proj_size, 2, net.batch_first, 0.0, True, net.bidirectional
    settings += ([3, 2, 1] if is_packed else [], None)
    expected = [output, *(states if mode == 2 else [states])]
    assert_close(list(run(aten._cudnn_rnn, *tensors, *settings))[: len(expected)], expected)

    grad = torch.randn_like(output)
    arguments = *tensors, None, grad, None, None, *settings, None, [True] * 4
    of_x, of_h, _, of_weights = run(aten._cudnn_rnn_backward, *arguments)
    assert_close([of_x, of_h, *of_weights], torch.autograd.grad(output, [x, h, *weights], grad))


def test_norms_and_ctc():
    x, weight, grad = leaves((4, 3, 5), (3, 5), (4, 3, 5))
    expected = F.rms_norm(x, (3, 5), weight)
    out, rstd = run(aten._fused_rms_norm, x, [3, 5], weight, None)
    found = run(aten._fused_rms_norm_backward, grad, x, [3, 5], rstd, weight, [True, True])
    assert_close([out, *found], [expected, *torch.autograd.grad(expected, (x, weight), grad)])

    weight, bias = leaves(3, 3)
    expected = F.batch_norm(x, None, None, weight, bias, True)
    out, *saved, _ = run(aten.cudnn_batch_norm, x, weight, bias, None, None, True, 0.1, 1e-5)
    found = run(aten.cudnn_batch_norm_backward, x, grad, weight, None, None, *saved, 1e-5, None)
    assert_close([out, *found], [expected, *torch.autograd.grad(expected, (x, weight, bias), grad)])

    arguments = x.log_softmax(2), torch.tensor([1, 2, 3], dtype=torch.int32), [4] * 3, [1] * 3
    found = run(aten._cudnn_ctc_loss, *arguments, 0, True, False)
    assert_close(found, F.ctc_loss(*arguments, reduction="none"))


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """Replays a real dump, with the given call in the place of its own."""
    dump = load_dump(dump_of("attention_scores_overflow", tmp_path_factory.mktemp("dumps")))

    def with_call(op, args, dtypes=("float16",) * 4):
        tensors = {}

        def name(tensor):
            if tensor is UNKEPT:
                return ""
            tensors[key := f"input {len(tensors)}"] = tensor
            return key

        outputs = [TensorInfo(f"output {n}", dtype) for n, dtype in enumerate(dtypes)]
        call = encode_call(op.default, args, {}, name)
        incident = dataclasses.replace(dump.incident, call=call, outputs=outputs)
        return replay(dataclasses.replace(dump, incident=incident, tensors=tensors))

    return with_call


def half(value, *shape):
    return torch.full(shape, value, dtype=torch.float16)


def rnn_call(x, weights, h):
    return x, weights, 2, UNKEPT, h, None, 0, h.shape[-1], 0, 1, False, 0.0, True, False, [], None


RAMP = torch.arange(8.0).reshape(2, 4).half()
ONES, LARGE = torch.ones(4), torch.full((4,), 1e5)
QKV = [half(0, 1, 1, 4, 8), half(0, 1, 1, 1, 8), half(0, 1, 1, 1, 8)]
GRAD, LARGE_ROWS = half(6e4, 1, 1, 4, 8), half(6e4, 2, 4)
RNN = rnn_call(half(300, 2, 1, 4), [half(300, 4, 4), half(0, 4, 4)], half(0, 1, 1, 4))
OVERFLOWS = {
    "_log_softmax_backward_data": (LARGE[None], torch.zeros(1, 4), 1, torch.float16),
    "_softmax_backward_data": (LARGE[None] * 9 * RAMP[:1], ONES[None] / 4, 1, torch.float16),
    "_fused_rms_norm": (RAMP, [4], half(6e4, 4), 1e-5),
    "_fused_rms_norm_backward": (LARGE_ROWS, RAMP, [4], torch.ones(2, 1), None, [True, False]),
    "native_layer_norm": (RAMP, [4], LARGE, ONES, 1e-5),
    "cudnn_batch_norm": (RAMP, LARGE, ONES, ONES, ONES, True, 0.1, 1e-5),
    "cudnn_batch_norm_backward": (RAMP, LARGE_ROWS, ONES, None, None, ONES, ONES, 1e-5, UNKEPT),
    "native_batch_norm_backward": (
        *(LARGE_ROWS, RAMP, ONES * 2, ONES, ONES, ONES[:0], ONES[:0]),
        *(False, 1e-5, [True] * 3),
    ),
    "_cudnn_rnn": RNN,
    "_cudnn_rnn_backward": (
        *RNN[:6],
        UNKEPT,
        half(300, 2, 1, 4),
        None,
        None,
        *RNN[6:],
        UNKEPT,
        [True] * 4,
    ),
    "_thnn_fused_gru_cell": (half(0, 2, 12), half(6e4, 2, 12), RAMP, None, half(6e4, 12)),
    "_thnn_fused_lstm_cell_backward_impl": (
        None,
        LARGE_ROWS,
        LARGE_ROWS,
        RAMP,
        half(0.5, 2, 16),
        False,
    ),
    "_scaled_dot_product_cudnn_attention_backward": (
        GRAD,
        *QKV,
        *[UNKEPT] * 4,
        *[None] * 3,
        4,
        1,
        0.0,
        False,
    ),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_in_a_gpus_kernel_replays(replayed, name):
    trials = replayed(getattr(aten, name), OVERFLOWS[name]).trials
    assert [trial.error for trial in trials] == [None] * 4
    assert [trial.dtype for trial in trials if trial.finite] == WIDER


def test_half_to_float_gives_float32(replayed):
    logits = torch.tensor([[-6e4, 6e4]]).half()
    own = replayed(aten._log_softmax, (logits, 1, True), ["float32"]).trials[0]
    assert (own.dtype, own.finite, own.stats.min) == ("float32", True, -120_000)


def test_a_target_that_is_too_long_for_cudnns_ctc_loss_replays(replayed):
    call = torch.zeros(1, 1, 3), torch.tensor([1, 2], dtype=torch.int32), [1], [2], 0, True, False
    result = replayed(aten._cudnn_ctc_loss, call, ["float32"])
    assert [trial.stats.num_inf for trial in result.trials] == [1] * 3


LONG = half(0, 1, 1, 2**15, 1)


@pytest.mark.parametrize(
    ("name", "args", "words"),
    [
        ("_scaled_dot_product_flash_attention", [LONG] * 3, "the limit is 268,435,456"),
        ("_thnn_fused_gru_cell", (half(0, 2**15, 3), half(0, 1, 3 * 2**15), RAMP), "the limit is"),
        ("_cudnn_rnn", rnn_call(half(0, 2**17, 1, 4), RNN[1], RNN[4]), "the limit is 65,536"),
        ("_cudnn_rnn", rnn_call(RNN[0], [half(0, 4, 3)] * 2, RNN[4]), "does not run here"),
        ("cudnn_batch_norm", (RAMP, ONES[:1], *[None] * 3, True, 0.1, 1e-5), "do not fit"),
        ("cudnn_batch_norm_backward", (RAMP, RAMP, ONES, *[None] * 4, 1e-5, None), "do not fit"),
        ("_cudnn_ctc_loss", (torch.zeros(1, 1, 3), torch.tensor([9]), [1], [1], 0), "do not fit"),
        ("batch_norm_stats", (RAMP, 1e-5), "has no CPU kernel"),
    ],
)
def test_what_cannot_be_run_safely_is_refused_with_the_reason(replayed, name, args, words):
    with pytest.raises(DumpError, match=words):
        replayed(getattr(aten, name), args)
