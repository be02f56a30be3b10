import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qcomm
from qcomm.formats import format_names, get_format
from qcomm.metrics.compare import compare_formats
from qcomm.metrics.measure import measure_error
from tests.metrics.truth import assert_describes, decoded


# Normal values get about 15 dB from rot3 and 6 more for each bit, 56 from bf16 and 74 from fp16.
@pytest.mark.parametrize(
    ("min_snr_db", "cheapest"),
    [(14, "rot3"), (20, "rot4"), (28, "rot6"), (41, "rot8"), (50, "fp16"), (math.inf, "fp32")],
)
def test_the_cheapest_format_that_is_good_enough_is_named(min_snr_db, cheapest):
    assert compare_formats(torch.randn(4096), min_snr_db).recommended == cheapest


def test_totals_cover_all_tensors_and_each_has_its_own_report():
    tensors = {"a": torch.randn(33, 5), "b": torch.randn(70).bfloat16() * 9}
    comparison = compare_formats(tensors)
    assert set(comparison.totals) == set(format_names())
    bits = [total.bits_per_value for total in comparison.totals.values()]
    assert bits == sorted(bits)
    assert comparison.totals["mx4"].bits_per_value == 8 * 17 * (6 + 3) / 235
    values = torch.cat([x.flatten().float() for x in tensors.values()])
    for format, total in comparison.totals.items():
        assert_describes(total, values, torch.cat([decoded(x, format) for x in tensors.values()]))
        assert comparison.tensors["b"][format] == measure_error(tensors["b"], format)


def test_a_tensor_of_small_values_is_not_hidden_by_the_total():
    tensors = {"large": torch.randn(4096), "small": torch.randn(64) * 1e-9}
    comparison = compare_formats(tensors, 50)
    assert comparison.totals["fp16"].snr_db > 70
    assert comparison.recommended == "bf16"


def test_a_format_that_overflows_is_not_recommended():
    assert compare_formats(torch.tensor([1e5, 1, 2]), 0, formats="fp16").recommended is None


def test_a_format_that_collectives_refuse_is_not_recommended():
    comparison = compare_formats(torch.rand(4096) / 2, 28, formats=["hfp8", "mxfp8"])
    assert comparison.totals["hfp8"].snr_db > 28
    assert comparison.recommended == "mxfp8"
    assert "hides NaN or Inf: hfp8" in str(comparison)


def test_a_format_that_loses_every_value_to_a_neighbours_inf_is_not_recommended():
    mask = torch.tensor([0, -math.inf]).repeat(64)
    comparison = compare_formats({"weight": torch.randn(4096), "mask": mask})
    assert comparison.recommended == "fp16"
    assert "64 in mask" in str(comparison)
    worst = str(comparison).split("\n\n")[1].splitlines()[2:]
    assert [row.split()[-1] for row in worst] == ["mask", "weight"]


def test_tensors_without_a_finite_value_do_not_count():
    nothing = {"empty": torch.empty(0), "nan": torch.full((32,), math.nan)}
    assert compare_formats({"weight": torch.randn(4096), **nothing}, 20).recommended == "rot4"
    assert compare_formats(nothing).recommended is None
    assert "no finite value" in str(compare_formats(nothing))


def test_a_recipe_overrides_only_what_the_usual_format_fails():
    tensors = {f"model.layers.{i}.weight": torch.randn(8192) for i in range(3)}
    tensors |= {f"model.layers.{i}.gate[0]": torch.randn(256) * 1e-36 for i in range(3)}
    tensors |= {"model.layers.1.bias": torch.randn(256) * 1e-36, "bias": torch.randn(256) * 1e-36}
    tensors |= {"model.head.bias": torch.randn(256), "bn.running_var": torch.randn(99) * 1e-44}
    comparison = compare_formats(tensors, 31, formats=["rot4", "rot6", "bf16", "fp32"])
    overrides = {"bias": "bf16", "*.gate[[]0]": "bf16", "*.1.bias": "bf16"}
    assert comparison.recipe == {"format": "rot6", "overrides": overrides}
    assert comparison.recommended == "fp32"
    assert f"every parameter at least 31 dB with\n  overrides={overrides}" in str(comparison)
    assert compare_formats(tensors, 31, formats="rot6").recipe is None


@pytest.mark.parametrize(
    ("kept", "hidden", "overrides"),
    [
        pytest.param(1.0, 0.0, {}, id="exact-in-mx4"),
        pytest.param(0.0, -math.inf, {}, id="exact-in-rot2"),
        pytest.param(1.0, -math.inf, {"*.bias": "bf16"}, id="spoilt-in-rot6"),
    ],
)
def test_masks_do_not_choose_the_recipes_format(kept, hidden, overrides):
    # Rows of the last mask are so short that each group has an Inf.
    is_kept = torch.ones(256, 256).tril() if not overrides else torch.eye(8).repeat(999, 1)
    mask = torch.where(is_kept.bool(), kept, hidden)
    tensors = {"weight": torch.randn(4096), "bias": mask}  # GPT-2's name for its mask
    comparison = compare_formats(tensors, 31, formats=["rot2", "mx4", "rot6", "bf16"])
    assert comparison.two_valued == ("bias",)
    assert comparison.recipe == {"format": "rot6", "overrides": overrides}


def test_a_third_value_anywhere_makes_a_tensor_count():
    x = torch.cat([torch.tensor([0.0, 1.0]).repeat(2**17), torch.tensor([0.5])])
    comparison = compare_formats({"x": x, "w": torch.randn(4096)}, 31, formats=["mx4", "rot6"])
    assert comparison.recipe == {"format": "mx4", "overrides": {"*.w": "rot6"}}


def _pasted(rank, world):
    def layer():
        return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))

    model = DistributedDataParallel(nn.Sequential(layer(), layer()))
    saved = {name: torch.randn(x.shape) for name, x in model.state_dict().items()}
    saved["module.1.0.bias"] *= 1e-36
    saved["module.0.1.running_var"] *= 1e-36
    recipe = compare_formats({"model": saved}, 28, formats=["rot6", "bf16"]).recipe
    assert recipe == {"format": "rot6", "overrides": {"*.1.0.bias": "bf16"}}
    qcomm.compress_ddp(model, **recipe)
    model(torch.randn(8, 64)).pow(3).sum().backward()
    gradients = [layer[0].bias.grad for layer in model.module]
    return [torch.equal(each, each.bfloat16().float()) for each in gradients]


def test_a_checkpoints_recipe_can_be_pasted(ranks):
    assert ranks(2).run(_pasted)[0] == [False, True]  # which of two biases arrived in bf16


def test_nested_entries_get_distinct_names_and_the_rest_is_skipped():
    x = torch.ones(3)
    root = {"a.b": x, "a": {"b": x, 0: [x, 2]}, "n": torch.arange(3), "losses": [0.1] * 9}
    root |= {"sparse": torch.eye(2).to_sparse(), "meta": x.to("meta"), "no": None, "loop": root}
    comparison = compare_formats(root, formats=[get_format("int8", group_size=64)])
    assert list(comparison.tensors) == ["a.b", "a.b'", "a.0.0"]
    assert list(comparison.totals) == ["int8:group_size=64"]
    assert comparison.skipped == {
        "a.0.1": "int",
        "n": "int64",
        "losses": "list",
        "sparse": "sparse_coo",
        "meta": "meta",
        "no": "NoneType",
        "loop": "repeat: the whole",
    }


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"tensors": torch.nn.Linear(1, 1)},
            TypeError,
            "tensors must be a tensor, a dict or a list",
        ),
        ({"tensors": torch.arange(2)}, TypeError, "tensors has dtype torch.int64"),
        ({"tensors": {}}, ValueError, "no float tensor to measure$"),
        ({"tensors": {"step": 3}}, ValueError, r"only step \(int\)"),
        ({"min_snr_db": "mx4"}, TypeError, "min_snr_db must be a number"),
        ({"min_snr_db": math.nan}, ValueError, "min_snr_db is NaN"),
        ({"formats": []}, ValueError, "formats is empty"),
        ({"formats": ["mx5"]}, ValueError, "unknown format"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        compare_formats(**{"tensors": torch.ones(2), **arguments})
