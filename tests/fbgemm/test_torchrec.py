"""Real sharded embeddings on three gloo ranks, against the same tables unsharded."""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from qcomm.integrations.torchrec import codec_registry, get_qcomm_codecs_registry
from qcomm.quantize_comm import QuantizedCommCodec
from qcomm.split_embedding_configs import SparseType

torchrec = pytest.importorskip("torchrec")

from torch.distributed.optim import _apply_optimizer_in_backward  # noqa: E402
from torchrec.distributed import DistributedModelParallel, comm_ops, sharding_plan  # noqa: E402
from torchrec.distributed import fbgemm_qcomm_codec as theirs  # noqa: E402
from torchrec.distributed.embedding import EmbeddingCollectionSharder  # noqa: E402
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder  # noqa: E402
from torchrec.distributed.types import CommOp, ShardingPlan  # noqa: E402

WORLD, ROWS, NAMES = 3, 48, ("a", "b")
SUMMED = CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER.name
POOLED = CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL.name
EXACT = {"rtol": 0, "atol": 0}

# Each format's SNR on Gaussian values, in dB; a float of p bits has 6.02 p + 7.44. A test allows
# 7 dB either way: a sum over three ranks rounds up to five times, and 10 log10(5) is 7.
SNR = {"fp16": 73.7, "bf16": 55.6, "int8": 46.7, "fp8": 32.5, "mxfp8": 31.5, "fp8_bwd": 25.5}
SNR |= {"int4": 21.7, "mx4": 19.0, "rot8": 45.5, "rot6": 33.4}


class Job(NamedTuple):
    """Table-wise jobs put a table on ranks 0 and 1, so rank 2 has none."""

    kind: str = "table_wise"
    dim: int = 32
    batch: int = 16
    sync: bool = False


def _places(kind):
    if kind.endswith("row_wise"):
        return dict.fromkeys(NAMES, sharding_plan.row_wise())
    if kind == "column_wise":
        return dict.fromkeys(NAMES, sharding_plan.column_wise(ranks=[0, 2]))
    return {name: sharding_plan.table_wise(rank) for rank, name in enumerate(NAMES)}


def _tables(job):
    sequence = job.kind.startswith("sequence")
    config = torchrec.EmbeddingConfig if sequence else torchrec.EmbeddingBagConfig
    configs = [
        config(name=name, feature_names=[name], num_embeddings=ROWS, embedding_dim=job.dim)
        for name in NAMES
    ]
    kind = torchrec.EmbeddingCollection if sequence else torchrec.EmbeddingBagCollection
    return kind(configs, device=torch.device("meta"))


def _shards(model):
    """This rank's pieces of each table, with where they lie in it."""
    for key, table in model.state_dict().items():
        for shard in table.local_shards():
            spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
            index = tuple(slice(start, start + size) for start, size in spans)
            yield (NAMES.index(key.split(".")[-2]), *index), shard.tensor


def _weights(job):
    return torch.randn(len(NAMES), ROWS, job.dim, generator=torch.Generator().manual_seed(7))


def _batch(job, rank):
    """A rank's ids as TorchRec's input, and the same as [output rows, ids in a bag] per table."""
    generator = torch.Generator().manual_seed(rank)
    counts = [job.batch] * 2 if job.kind != "variable" else [job.batch - 1 - rank, job.batch // 2]
    bags = [torch.randint(ROWS, (count, 2), generator=generator) for count in counts]
    options = {"values": torch.cat(bags).flatten(), "lengths": torch.full((sum(counts),), 2)}
    if job.kind == "variable":
        repeats = torch.stack([torch.arange(job.batch) % count for count in counts])
        options["stride_per_key_per_rank"] = [[count] for count in counts]
        options["inverse_indices"] = (list(NAMES), repeats)
        bags = [bag[rows] for bag, rows in zip(bags, repeats, strict=True)]
    if job.kind.startswith("sequence"):
        bags = [bag.view(-1, 1) for bag in bags]
    return torchrec.KeyedJaggedTensor(list(NAMES), **options), bags


def _gradient(like, rank):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(100 + rank))


def _step(rank, job, registry, train=True):
    """This rank's output, and its share of the change to the tables."""
    warnings.simplefilter("ignore", FutureWarning)
    tables, sequence = _tables(job), job.kind.startswith("sequence")
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 1.0})
    kind = EmbeddingCollectionSharder if sequence else EmbeddingBagCollectionSharder
    sharder = kind(qcomm_codecs_registry=registry)
    plan = sharding_plan.construct_module_sharding_plan(
        tables, _places(job.kind), sharder=sharder, local_size=WORLD, device_type="cpu"
    )
    model = DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )
    before, change = _weights(job), torch.zeros(len(NAMES), ROWS, job.dim)
    for index, shard in _shards(model):
        shard.copy_(before[index])
    comm_ops.set_use_sync_collectives(job.sync)
    try:
        with torch.set_grad_enabled(train):
            found = model(_batch(job, rank)[0]).wait()
        out = torch.stack([found[name].values() if sequence else found[name] for name in NAMES])
        if train:
            out.backward(_gradient(out, rank))
    finally:
        comm_ops.set_use_sync_collectives(False)
    for index, shard in _shards(model):
        change[index] = shard - before[index]
    return out.detach(), change


def _ours(rank, world, job, forward, backward, train=True):
    with warnings.catch_warnings(action="ignore"):
        return _step(rank, job, codec_registry(forward, backward), train)


def _snrs(job, results):
    """How near the outputs and the update are to those of unsharded float64 tables."""
    weights, outs = _weights(job).double().requires_grad_(), []
    for rank in range(WORLD):
        bags = _batch(job, rank)[1]
        outs.append(torch.stack([weights[i][bag].sum(1) for i, bag in enumerate(bags)]))
        outs[-1].backward(_gradient(outs[-1], rank).double())
    update = -weights.grad / WORLD  # TorchRec averages over the ranks
    pairs = [
        (torch.stack([out for out, _ in results]), torch.stack(outs).detach()),
        (sum(change for _, change in results), update),
    ]
    return [float(20 * (true.norm() / (got - true).norm()).log10()) for got, true in pairs]


@pytest.mark.parametrize(
    ("job", "forward", "backward", "on_the_wire"),
    [
        *((Job(), name, name, None) for name in ("fp16", "bf16", "int8", "mx4", "mxfp8", "int4")),
        (Job(), "rot8", "rot6", None),
        (Job("sequence", dim=256), "rot8", "rot6", None),
        (Job(), "fp8", "fp8", ("fp8", "fp8_bwd")),
        (Job("column_wise", dim=64), "int8", "mx4", None),
        (Job("sequence"), "mx4", "int8", None),
        (Job("sequence"), "bf16", "int4", None),
        (Job("sequence", dim=16), "int8", "mx4", None),  # a group spans two rows of the gradient
        (Job("sequence_row_wise"), "mxfp8", "fp16", None),
        (Job("variable"), "int8", "mx4", None),
        (Job("variable"), "fp16", "mxfp8", None),
        (Job("row_wise"), "bf16", "fp16", None),
        (Job("row_wise"), "mx4", "int8", ("fp16", "bf16")),
        # Splits of 5 x 20 values fill no whole groups of 32: pad them, or take smaller groups.
        *((Job(dim=20, batch=5), name, "bf16", None) for name in ("mx4", "int8", "mxfp8", "int4")),
        (Job(dim=20, batch=5), "int8:group_size=20", "mx4:group_size=20", ("int8", "mx4")),
        (Job("sequence", dim=20), "mx4:group_size=4", "int8:group_size=20", ("mx4", "int8")),
    ],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else value,
)
def test_a_step_is_as_exact_as_its_formats(ranks, job, forward, backward, on_the_wire):
    results = ranks(WORLD).run(_ours, job, forward, backward)
    expected = [SNR[name] for name in on_the_wire or (forward, backward)]
    assert _snrs(job, results) == pytest.approx(expected, abs=7)


def test_unscaled_fp8_trains_too(ranks):
    """It saturates at 0.9375, so its truth is the clamped output, within half of a 3-bit step."""
    job = Job("sequence")
    exact, results = (ranks(WORLD).run(_ours, job, name, name) for name in ("fp32", "hfp8"))
    for (out, change), (true_out, true_change) in zip(results, exact, strict=True):
        torch.testing.assert_close(out, true_out.clamp(-0.9375, 0.9375), rtol=2**-4, atol=2**-18)
        assert torch.equal(change.any(-1), true_change.any(-1))


def test_synchronous_mode_trains_through_a_float_codec(ranks):
    job = Job("row_wise", sync=True)
    results = ranks(WORLD).run(_ours, job, "fp16", "mx4")  # the backward codec goes unused
    assert _snrs(job, results) == pytest.approx([SNR["fp16"]] * 2, abs=7)


def _refused(rank, world, job, forward, backward):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        _ours(rank, world, job, forward, backward)
    return str(caught.value)


def test_synchronous_mode_refuses_to_train_through_bytes_but_evaluates(ranks):
    job = Job(sync=True)
    for message in ranks(WORLD).run(_refused, job, "int8", "int8"):
        assert re.search(r"int8 carries no gradient.*set_use_sync_collectives\(False\)", message)
    results = ranks(WORLD).run(_ours, job, "int8", "int8", False)
    assert _snrs(job, results)[0] == pytest.approx(SNR["int8"], abs=7)


def test_a_ragged_gradient_is_refused_on_every_rank(ranks):
    for message in ranks(WORLD).run(_refused, Job(dim=20, batch=5), "mx4", "mx4"):
        assert re.search(r"input_len=100 .* groups of 32.* row_dim .* such as 4", message)


def _config(forward, backward, **options):
    return theirs.QCommsConfig(theirs.CommType[forward], theirs.CommType[backward], **options)


def _mixed(rank, world, job, config, our_ranks):
    build = get_qcomm_codecs_registry if rank in our_ranks else theirs.get_qcomm_codecs_registry
    with warnings.catch_warnings(action="ignore"):
        return _step(rank, job, build(config, device=torch.device("cpu")))


@pytest.mark.parametrize(
    ("job", "config"),
    [
        (Job(), _config("INT8", "MX4")),
        (Job(dim=20, batch=5), _config("MX4", "BF16", mx4_rounding_mode=4)),
        (Job("sequence"), _config("MX4", "MX4", mx4_quantize_dim=16, mx4_rounding_mode=1)),
        (Job("row_wise"), _config("MX4", "MX4")),
    ],
    ids=["table_wise", "padded", "sequence", "row_wise"],
)
def test_our_ranks_train_with_fbgemm_ranks_to_the_same_bits(ranks, job, config):
    expected = ranks(WORLD).run(_mixed, job, config, ())
    torch.testing.assert_close(ranks(WORLD).run(_mixed, job, config, (1, 2)), expected, **EXACT)


def _padding_fp8(rank, world, job):
    config = _config("FP8", "FP16", fp8_quantize_dim=32)
    with mock.patch.dict(os.environ, TORCHREC_ENABLE_FP8_ROWWISE_PADDING="1"):
        return _mixed(rank, world, job, config, range(world))


@pytest.mark.parametrize("kind", ["table_wise", "variable"])
def test_torchrec_pads_rowwise_fp8_when_its_environment_says_so(ranks, kind):
    job = Job(kind, dim=20, batch=7)
    results = ranks(WORLD).run(_padding_fp8, job)
    assert _snrs(job, results) == pytest.approx([SNR["fp8"], SNR["fp16"]], abs=7)


@pytest.mark.parametrize("precision", [SparseType.MX4, "int8", "fp8", "mxfp8", "int4"])
def test_rows_are_padded_where_torchrec_asks_for_the_size_but_does_not_pad(precision):
    """TorchRec 1.6 does so, and 1.8 pads with zeros itself."""
    codec = codec_registry(precision, "bf16", reduce_scatter=("fp16", "bf16"))[POOLED].forward
    x, ctx = torch.randn(8, 20), codec.create_context()
    assert codec.padded_size(x, [20, 40], 0, ctx) == (32, 12)
    padded = torch.cat([x, torch.zeros(8, 12)], 1)
    expected = QuantizedCommCodec(precision).encode(padded.flatten())
    assert torch.equal(codec.encode(x, ctx), expected)
    assert torch.equal(codec.encode(padded, ctx), expected)


@pytest.mark.parametrize("precision", ["int8", "hfp8", "mx4", SparseType.FP8])
def test_bytes_stay_out_of_the_summed_slot_with_a_warning(precision):
    with pytest.warns(UserWarning, match="sum their payloads.*fp16 forward and bf16 backward"):
        registry = codec_registry(precision, precision)
    assert set(registry) == {op.name for op in CommOp}
    for slot, pair in registry.items():
        expected = [torch.float16, torch.bfloat16] if slot == SUMMED else [torch.uint8] * 2
        assert [pair.forward.quantized_dtype, pair.backward.quantized_dtype] == expected


@pytest.mark.filterwarnings("error")
def test_the_summed_slot_can_be_chosen_and_takes_the_loss_scale():
    registry = codec_registry(
        "mx4", "fp16", reduce_scatter=("fp32", "fp16"), backward_loss_scale=1024
    )
    assert registry[SUMMED].forward.quantized_dtype is torch.float32
    for pair in registry.values():
        assert pair.backward.encode(torch.tensor([0.5])).tolist() == [512]
    with pytest.raises(ValueError, match=r"reduce_scatter=\('fp16', 'int8'\).*use fp32, fp16"):
        codec_registry("mx4", "mx4", reduce_scatter=("fp16", "int8"))
    with pytest.raises(TypeError, match="not 'bf16'; pass a pair"):
        codec_registry("mx4", "mx4", reduce_scatter="bf16")


@pytest.mark.filterwarnings("ignore:row-wise sharded", "ignore:loss_scale")
@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@pytest.mark.parametrize(
    "config",
    [
        _config("FP16", "BF16", forward_loss_scale=8.0, backward_loss_scale=1024.0),
        _config("FP8", "FP8", fp8_quantize_dim=64, fp8_quantize_dim_bwd=16, fp8_bwd_uses_143=True),
        _config("FP8", "MX4", mx4_quantize_dim=16, mx4_rounding_mode=4, backward_loss_scale=4.0),
        _config("MX4", "FP8", fp8_quantize_dim=8, output_dtype=theirs.SparseType.BF16),
    ],
)
def test_a_config_gives_the_codecs_that_torchrec_would_make(config, device):
    """TorchRec's own builder, handed our class, is the truth."""
    with mock.patch.object(theirs, "FbgemmQuantizedCommCodec", QuantizedCommCodec):
        expected = theirs.get_qcomm_codecs_registry(config, device=device)
    registry, x = get_qcomm_codecs_registry(config, device=device), torch.randn(256)
    assert list(registry) == list(expected)
    for slot in expected:
        for direction in ("forward", "backward"):
            ours, true = (getattr(codecs[slot], direction) for codecs in (registry, expected))
            payload = true.encode(x)
            torch.testing.assert_close(ours.encode(x), payload, **EXACT)
            torch.testing.assert_close(ours.decode(payload), true.decode(payload), **EXACT)


def test_a_config_can_name_its_slots_and_needs_none_for_fp32():
    slots = [CommOp[POOLED]]
    assert list(get_qcomm_codecs_registry(_config("INT8", "INT8"), slots)) == [POOLED]
    assert get_qcomm_codecs_registry(_config("FP32", "FP32")) is None
    with pytest.raises(TypeError, match="QCommsConfig, not 'int8'; codec_registry"):
        get_qcomm_codecs_registry("int8")


def test_the_example_learns_as_well_compressed():
    script = Path(__file__).parents[2] / "examples" / "torchrec_embeddings.py"
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    losses = re.findall(r"(\w+) forward .* loss ([\d.]+) -> ([\d.]+)", printed.stdout)
    assert [format for format, _, _ in losses] == ["fp32", "int8"]
    assert all(float(last) < float(first) / 1000 for _, first, last in losses)
