import math

import numpy as np
import pytest
import torch

from amp_guard import all_finite, has_inf, has_nan, measure, tensor_stats
from amp_guard.vocabulary.stats import TensorStats
from tests.measure.kinds import UNREADABLE, VALUELESS

NAN, INF = math.nan, math.inf
FUNCTIONS = [tensor_stats, all_finite, has_nan, has_inf]


def test_the_fields():
    stats = tensor_stats(torch.tensor([NAN, INF, -INF, -INF, 0, -0.0, -4, 3, 1]))
    expected = TensorStats(9, 1, 3, 1, 2, 2, 1, 2, 3, -4, 0, 1.6, math.sqrt(6.5), math.sqrt(26))
    assert vars(stats) == pytest.approx(vars(expected))
    assert (stats.finite, stats.peak) == (False, 4)
    assert (
        str(stats) == "n=9 min=-4 max=3 mean=0 std=2.54951 norm=5.09902 zero=2 nan=1 +inf=1 -inf=2"
    )


def test_no_finite_value_and_one():
    none, one = tensor_stats([torch.tensor([NAN]), torch.tensor(-2.0)])
    assert [none.max, none.min, none.mean, none.abs_mean, none.std, none.norm] == [None] * 6
    assert str(none) == "n=1 nan=1"
    assert (one.mean, one.std, one.norm) == (-2, 0, 2)


def test_containers_keep_their_shape():
    a, b = torch.ones(1), torch.ones(2)
    first, second = tensor_stats(a), tensor_stats(b)
    assert tensor_stats((a, b)) == tensor_stats({"a": a, "b": b}.values()) == [first, second]
    assert tensor_stats({"x": [a], "y": b}) == {"x": [first], "y": second}
    assert [s.numel for s in tensor_stats(torch.nn.Linear(2, 3).parameters())] == [6, 3]
    assert (tensor_stats([]), tensor_stats({}), all_finite([]), has_inf({})) == (
        [],
        {},
        True,
        False,
    )


@pytest.mark.parametrize(
    "values",
    [[1.0], [NAN], [-INF], [NAN, INF], [], [7], [complex(NAN, INF)], [complex(3e38, 3e38)]],
    ids=str,
)
def test_predicates_agree_with_torch(values):
    tensor = torch.tensor(values)
    expected = [
        bool(x) for x in (tensor.isfinite().all(), tensor.isnan().any(), tensor.isinf().any())
    ]
    for given in tensor, [torch.ones(2), tensor], {"a": tensor}:
        answers = [all_finite(given), has_nan(given), has_inf(given)]
        assert answers == expected
        assert {type(answer) for answer in answers} == {bool}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("value", [None, 1.0, "text", np.ones(2), [torch.ones(1), None]], ids=repr)
def test_what_is_not_a_tensor_is_refused(function, value):
    with pytest.raises(TypeError, match="expected a tensor"):
        function(value)


@pytest.mark.filterwarnings("error::amp_guard.vocabulary.notices.GuardWarning", "ignore:.*quantize")
@pytest.mark.parametrize("kind", [*VALUELESS, *UNREADABLE])
def test_what_cannot_be_read_is_refused(kind):
    for function in FUNCTIONS:
        with pytest.raises(ValueError, match=f"cannot read the values of .*{kind}"):
            function((VALUELESS | UNREADABLE)[kind]())


@pytest.mark.usefixtures("either_backend")
def test_inside_a_compiled_function():
    def double(x):
        y = x * 2
        return all_finite(y), has_inf(y), tensor_stats(y).max, measure.scan_peaks([y]).finite

    compiled = torch.compile(double, backend="eager")
    assert compiled(torch.ones(2)) == (True, False, 2, True)
    assert compiled(torch.tensor([3e38, 3])) == (False, True, 6, False)
