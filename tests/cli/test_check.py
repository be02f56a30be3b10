from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import qcomm
from qcomm.cli import main
from qcomm.cli.check import case, hooks, kernels, lossless, weights
from qcomm.cli.check.ranks import Ranks, every_ranks_values, group_on
from qcomm.cli.pool import Pool
from qcomm.codec import backends
from qcomm.formats import format_names
from tests.programs import on_two_nodes, python
from tests.ranks import HAS_GPU

CPU = torch.device("cpu")


def check(capsys, device, *parts):
    status = main(["check", "--device", device, "--only", *parts])
    lines = capsys.readouterr().out.splitlines()
    return status, lines, [line for line in lines if line.startswith("FAIL")]


def test_sound_kernels_pass(compiled_backend, capsys, monkeypatch):
    names = format_names()
    if compiled_backend == ("triton", "cpu"):
        # The interpreter takes a second for each format. tests/codecs gives it all of them.
        names = ["bf16", "mx4", "rot7"]
        monkeypatch.setattr(kernels, "format_names", lambda: names)
    status, lines, failed = check(capsys, compiled_backend.device, "formats", "norms")
    assert (status, failed) == (0, [])
    assert lines[0].startswith(f"qcomm {qcomm.__version__}, Python")
    assert lines[2].startswith(f"pass  backend {compiled_backend.name}")
    assert {f"pass  format {name}" for name in names} <= set(lines)
    assert sum(line.startswith("pass  norm") for line in lines) == 6


def test_a_kernel_that_is_one_bit_wrong_is_caught(monkeypatch, capsys):
    codec = pytest.importorskip("qcomm.cpu.codec")

    def encode(input, out, fmt, *args, sound=codec.encode):
        sound(input, out, fmt, *args)
        out[1000] ^= fmt.name == "int4"

    monkeypatch.setattr(codec, "encode", encode)
    status, lines, (failure, _) = check(capsys, "cpu", "formats")
    assert status == 1
    assert failure.startswith("FAIL  format int4: 2 of")
    assert lines[-1].endswith(" passed, 2 failed, 0 skipped")


@pytest.mark.parametrize(
    ("kernel", "spoiled", "words"),
    [("write", 3, "bytes encoded with no base"), ("decode", 2, "bytes decoded with no base")],
)
def test_a_lossless_kernel_that_is_one_bit_wrong_is_caught(monkeypatch, kernel, spoiled, words):
    module = pytest.importorskip("qcomm.cpu.lossless")
    sound = getattr(module, kernel)

    def wrong(*args):
        sound(*args)
        args[spoiled].view(-1)[-1] ^= 1

    monkeypatch.setattr(module, kernel, wrong)
    faults = [case.mismatch(each.run, CPU) for each in lossless.kernels(CPU)]
    assert [words in fault for fault in faults[:3]] == [True] * 3, faults


def test_norm_kernels_that_crash_or_are_slightly_wrong_are_caught(monkeypatch, capsys):
    sound = qcomm.norm.layer_norm
    monkeypatch.setattr(qcomm.norm, "layer_norm", lambda x, *args: sound(x, *args) * _skew(x))
    monkeypatch.setattr(qcomm.norm, "rms_norm", lambda x, *args: x.no_such_thing)
    status, _, failed = check(capsys, "cpu", "norms")
    assert status == 1
    assert "layer_norm" in failed[0]
    assert "outputs are wrong" in failed[0]
    assert failed[1].startswith("FAIL  norm rms_norm: AttributeError")


def _skew(x):
    return 1 if backends.requested() == "ref" else 1.02


def test_a_backend_that_cannot_load_fails():
    command = ["-m", "qcomm", "check", "--device=cpu", "--only", "formats"]
    output, _ = python(*command, status=1, NUMBA_DISABLE_JIT="1")
    assert "skip  format int8: ref would be compared with itself" in output
    assert "FAIL  backend ref: qcomm cannot load its cpu backend" in output


def test_an_unknown_device(capsys):
    assert main(["check", "--device", "abacus"]) == 2
    assert "cannot use --device 'abacus'" in capsys.readouterr().err


def test_alone_it_starts_ranks_and_says_what_it_could_not_check(capsys, monkeypatch):
    # Forked ranks start sooner. test_pool.py spawns them, as the command does.
    monkeypatch.setattr("qcomm.cli.check.Pool", partial(Pool, start_method="forkserver"))
    parts = "collectives", "hooks", "lossless", "weights", "graphs", "sanitizer"
    status, lines, failed = check(capsys, "cpu", *parts)
    assert (status, failed) == (0, [])
    assert {"2 ranks, gloo on cpu", "4 ranks, gloo on cpu"} <= set(lines)
    for layout in ("one node", "each rank its own node", "2 nodes of 2"):
        for name in (
            "collective all_reduce",
            "DDP hook with its defaults in bf16",
            "FSDP2 hook with error feedback after exact steps",
            "lossless collectives in a region",
            "weight sync",
        ):
            assert f"pass  {name}, {layout}" in lines
    assert "pass  FSDP2's weights with weight_copy='auto', 2 nodes of 2" in lines
    assert "skip  CUDA graph of all_reduce, 2 nodes of 2: it needs a GPU" in lines
    assert "skip  stream sanitizer on the DDP hook, one node: it needs a GPU" in lines
    assert lines[-2].startswith("No GPU was checked: ")
    assert lines[-1] == "55 passed, 0 failed, 29 skipped"


def test_under_torchrun_it_checks_the_real_nodes_and_others(tmp_path):
    output, _ = on_two_nodes(tmp_path, "check", "--only", "lossless")
    assert "4 ranks on 2 nodes, " in output
    for layout in ("2 nodes of 2", "one node", "each rank its own node"):
        assert f"pass  lossless collectives in a region, {layout}\n" in output
    assert output.endswith("8 passed, 0 failed, 0 skipped\n")


def test_one_machine_pretends_to_have_two_levels():
    ranks = Ranks(CPU, "gloo", (tuple(range(5)),)).in_every_layout()
    assert ranks.main_layouts() == {
        "one node": ((0, 1, 2, 3, 4),),
        "2 nodes of 2 or 3": ((0, 1), (2, 3, 4)),
    }


def test_only_a_gpu_gets_a_parameter_of_several_windows():
    nodes = ((0, 1), (2, 3))
    assert hooks.large("DDP", torch.device("cuda"), nodes)[0] == "on 67,148,800 values"
    assert hooks.large("DDP", CPU, nodes)[0] == "on 124,928 values"


@pytest.mark.parametrize("size", [2, 8, 72])
def test_a_node_sums_the_values_exactly_in_bf16(monkeypatch, size):
    monkeypatch.setattr(dist, "get_world_size", lambda: size)
    nodes = (tuple(range(size)),)
    for values in (every_ranks_values, hooks._balanced):
        terms = torch.stack(values(64, 0, torch.bfloat16, nodes)).abs()  # the largest partial sums
        assert torch.equal(sum(terms.bfloat16()).double(), terms.double().sum(0))


def _with_options(name, **options):
    sound = getattr(qcomm, name)
    return mock.patch.object(qcomm, name, lambda *args, **ours: sound(*args, **ours | options))


def _no_sum_inside_a_node():
    return mock.patch.object(hooks, "group_on", return_value=group_on(((0,), (1,), (2,), (3,))))


def _shifted_by_a_group():
    def forward(layer, x, sound=hooks.Layer.forward):
        return sound(layer, x.roll(256, 1))

    return mock.patch.object(hooks.Layer, "forward", forward)


def _one_bit_of_a_gathered_weight():
    def flip(layer, _):
        layer.weight.data.view(torch.int16)[-1, -1] ^= 1

    def compress(model, sound=qcomm.compress_fsdp, **options):
        model.layers[-1].register_forward_pre_hook(flip)
        return sound(model, **options)

    return mock.patch.object(qcomm, "compress_fsdp", compress)


def _receivers_that_lose_their_base():
    def broadcast(sync, tensors, src, sound=qcomm.WeightSync.broadcast):
        for tensor in tensors if dist.get_rank() != src else ():
            tensor.zero_()
        sound(sync, tensors, src)

    return mock.patch.object(qcomm.WeightSync, "broadcast", broadcast)


FAULTS = {  # a fault, the number of ranks, the start of a case's name, and words of its message
    "endless warm-up": (
        partial(_with_options, "compress_ddp", format="rot8"),
        *(2, "DDP hook with its defaults in bf16", "gradients of step 16, in rot5"),
    ),
    "no exact steps": (
        partial(_with_options, "compress_fsdp", start_step=1),
        *(2, "FSDP2 hook with error feedback", "gradients of step 1, in no format"),
    ),
    "one level": (_no_sum_inside_a_node, 4, "DDP hook on", "gradients of step 0"),
    "misplaced group": (_shifted_by_a_group, 4, "FSDP2 hook on", "gradients of step 0"),
    "wrong weight": (_one_bit_of_a_gathered_weight, 2, "FSDP2's weights", "1 of 262144 bytes"),
    "no copy": (
        partial(_with_options, "compress_fsdp", weight_copy=None),
        *(2, "FSDP2's weights", "not just the change"),
    ),
    "no sync": (
        partial(mock.patch.object, qcomm.WeightSync, "broadcast"),
        *(2, "weight sync", "bytes of the weights of step 0"),
    ),
    "no base": (_receivers_that_lose_their_base, 2, "weight sync", "not just the change"),
    "no broadcast": (
        partial(mock.patch.object, dist, "broadcast"),
        *(2, "lossless collectives", "bytes of broadcast 0"),
    ),
    "idle region": (
        partial(_with_options, "compress", also=()),
        *(2, "lossless collectives", "compressed nothing"),
    ),
}


def _message_with(rank, world, fault):
    plant, _, name, _ = FAULTS[fault]
    ranks = Ranks(CPU, "gloo", ((0, 1), (2, 3)) if world == 4 else ((0,), (1,)))
    cases = [*hooks.hooks(ranks), *weights.weights(ranks), *lossless.collectives(ranks)]
    with plant():
        return case.mismatch(next(each for each in cases if each.name.startswith(name)).run, CPU)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_the_ranks_is_caught(ranks, fault):
    _, world, _, words = FAULTS[fault]
    assert words in ranks(world).run(_message_with, fault)[0]


def test_compiled_kernels_pass(capsys):
    status, lines, _ = check(capsys, "cuda" if HAS_GPU else "cpu", "compile")
    assert (status, lines[-1]) == (0, "8 passed, 0 failed, 0 skipped")
