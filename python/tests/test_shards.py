"""Versions from several publishers, fetched into other shardings and types, and as deltas."""

import itertools
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from conftest import PATIENCE, received, sent
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import railcast
from railcast import Shard

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def bits(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8)


def part(whole, axis, index, count):
    """One of `count` nearly equal cuts."""
    start, end = (whole.shape[axis] * it // count for it in (index, index + 1))
    offset = [start * (it == axis) for it in range(whole.ndim)]
    return Shard(whole.narrow(axis, start, end - start), offset, whole.shape)


def publish_rows(nodes, number, whole, **how):
    ranks = [node.rank for node in nodes]
    return [
        node.publish("w", number, {"w": part(whole, 0, index, len(nodes))}, ranks=ranks, **how)
        for index, node in enumerate(nodes)
    ]


@pytest.fixture(scope="module")
def meshes():
    """`meshes(shape)` is that mesh as each of its ranks sees it. Nothing is communicated."""
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    made = {}

    def of(shape):
        ranks = torch.arange(math.prod(shape))
        if shape not in made:
            made[shape] = [DeviceMesh("cpu", ranks.roll(it).view(shape)) for it in ranks.tolist()]
        return made[shape]

    yield of
    dist.destroy_process_group()


def any_placements(die, mesh, ndim):
    placements = []
    for _ in mesh:
        kind, axis = die.choice("rssx" if ndim else "r"), die.randrange(ndim or 1)
        made = {"r": dtensor.Replicate(), "s": dtensor.Shard(axis)}
        placements.append(made.get(kind) or _StridedShard(axis, split_factor=3))
    return placements


def restrided(die, tensor):
    """The same elements in memory with gaps, and with its axes in any order."""
    order = die.sample(range(tensor.ndim), tensor.ndim)
    steps = [die.choice([1, 1, 2]) for _ in order]
    memory = tensor.new_zeros(
        [tensor.shape[axis] * step for axis, step in zip(order, steps, strict=True)]
    )
    view = memory[tuple(slice(None, None, step) for step in steps)]
    return view.permute([order.index(axis) for axis in range(tensor.ndim)]).copy_(tensor)


def distributed(die, whole, mesh, placements):
    """As PyTorch cuts it."""
    local = dtensor.distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()
    local, layout = restrided(die, local), {"shape": whole.shape, "stride": whole.stride()}
    return dtensor.DTensor.from_local(local, mesh, placements, **layout)


def test_any_mesh_fills_any_other_as_pytorch_would_slice_and_cast_it(job, meshes):
    nodes, die = job(8), random.Random(19)
    torch.manual_seed(19)
    for number in range(1, 41):
        shapes = [die.choice([(1,), (2,), (3,), (4,), (2, 2), (2, 2), (1, 3)]) for _ in range(2)]
        wholes, wanted = {}, {}
        for name in "abcd":
            shape = [die.choice([0, 1, 2, 3, 5, 8, 13, 12]) for _ in range(die.randrange(4))]
            shape = [die.randrange(200, 400), die.randrange(500, 700)] if name == "a" else shape
            dtype = die.choice([*FLOATS, *FLOATS, torch.int64, torch.uint8])
            wholes[name] = (torch.randn(shape) * 50).to(dtype)
            wanted[name] = wholes[name].to(die.choice(FLOATS) if dtype in FLOATS else dtype)
        theirs, ours = (
            {name: any_placements(die, shape, whole.ndim) for name, whole in wholes.items()}
            for shape in shapes
        )
        trainers, copy = range(math.prod(shapes[0])), die.random() < 0.5
        for rank, mesh in enumerate(meshes(shapes[0])):
            state = {name: distributed(die, it, mesh, theirs[name]) for name, it in wholes.items()}
            nodes[rank].publish("w", number, state, ranks=trainers, copy=copy)

        fetches = []
        for node, mesh in zip(die.sample(nodes, 4), meshes(shapes[1]), strict=False):
            names = die.sample(sorted(wholes), die.randint(2, 4))
            expected = {name: distributed(die, wanted[name], mesh, ours[name]) for name in names}
            out = {name: distributed(die, wanted[name] * 0, mesh, ours[name]) for name in names}
            fetches.append((node.ifetch("w", number, out=out), expected))
        for version, expected in [(fetch.wait(PATIENCE), it) for fetch, it in fetches]:
            for name, tensor in expected.items():
                came = version.arrays[name].to_local()
                assert torch.equal(bits(came), bits(tensor.to_local())), (number, name)


def test_models_under_fsdp2_hsdp_and_tensor_parallelism_fill_each_other():
    command = ["railcast", "launch", "-n", "4", "--", sys.executable]
    program = Path(__file__).with_name("parallel_models.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, program], check=True, timeout=110, env=environment)


def test_a_partial_placement_is_refused_by_name(pair, meshes):
    partial = dtensor.DTensor.from_local(torch.ones(3), meshes((2,))[0], [dtensor.Partial()])
    with pytest.raises(railcast.UnsupportedError, match=r"'grad'.*Partial"):
        pair[0].publish("w", 1, {"grad": partial})
    with pytest.raises(railcast.UnsupportedError, match=r"'grad'.*Partial"):
        pair[0].fetch("w", 1, out={"grad": partial})


def test_filling_a_dtensor_between_forward_and_backward_is_noticed(pair, meshes):
    replicated = dtensor.DTensor.from_local(torch.ones(3), meshes((1,))[0], [dtensor.Replicate()])
    weight = torch.nn.Parameter(replicated)
    loss = (weight * weight).sum()
    with pair[0].publish("w", 1, torch.zeros(3)):
        pair[1].fetch("w", timeout=PATIENCE, out=weight.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_version_exists_only_once_all_its_ranks_have_published(job):
    (first, second, fetcher), wholes = job(3), [torch.full((4, 4), it) for it in range(3)]
    publish_rows([first, second], 1, wholes[1])
    early = second.publish("w", 2, {"w": part(wholes[2], 0, 1, 2)}, ranks=[1, 0])
    with pytest.raises(railcast.DeadlineError):
        early.ready(0.05)
    exact = fetcher.ifetch("w", 2)
    assert torch.equal(fetcher.fetch("w", timeout=PATIENCE).arrays["w"], wholes[1])
    assert not exact.done()
    first.publish("w", 2, {"w": part(wholes[2], 0, 0, 2)}, ranks=[0, 1])
    early.ready(PATIENCE)
    assert torch.equal(exact.wait(PATIENCE).arrays["w"], wholes[2])


def test_a_version_that_a_rank_passes_over_or_never_lives_to_publish_is_not_waited_for(job):
    (first, second, fetcher), whole = job(3), torch.ones(4, 4)
    first.publish("w", 1, {"w": part(whole, 0, 0, 2)}, ranks=[0, 1])
    fetch = fetcher.ifetch("w", 1)
    second.publish("w", 2, {"w": part(whole, 0, 1, 2)}, ranks=[0, 1])
    with pytest.raises(railcast.GoneError):
        fetch.wait(PATIENCE)
    first.publish("w", 3, {"w": part(whole, 0, 0, 2)}, ranks=[0, 1])
    fetch = fetcher.ifetch("w", after=2)
    second.close(PATIENCE)
    with pytest.raises(railcast.PeerLostError) as raised:
        fetch.wait(PATIENCE)
    assert raised.value.peer == 1


@pytest.mark.parametrize(("leader", "lead"), [(0, 2), (1, 2), (0, 5), (1, 5)])
def test_a_publisher_that_runs_ahead_leaves_a_whole_version_to_fetch(job, leader, lead):
    nodes, numbers = job(3), []

    def publish(rank, number):
        rows = part(torch.full((4, 4), number), 0, rank, 2)
        nodes[rank].publish("w", number, rows, ranks=[0, 1], copy=True)
        # By the end of a round trip, both know what the other has published.
        for sender in rank, 1 - rank:
            nodes[sender].send(1 - sender, "published", None)
            nodes[1 - sender].recv(sender, "published", timeout=PATIENCE)

    for number in range(1, 21):
        publish(leader, number)
        if number > lead:
            publish(1 - leader, number - lead)
            version = nodes[2].fetch("w", timeout=PATIENCE)
            assert (version.arrays == version.number).all()
            numbers.append(version.number)
    assert numbers == sorted(numbers) and numbers[-1] >= 20 - 2 * lead


def test_a_fetch_fails_if_the_lowest_publisher_has_gone_before_it_knew_of_the_name(job):
    nodes = job(4)
    nodes[1].close(PATIENCE)
    fetch = nodes[3].ifetch("w")
    with pytest.raises(railcast.PeerLostError):
        nodes[2].publish("w", 1, np.ones(3), ranks=[1, 2]).ready(PATIENCE)
    with pytest.raises(railcast.PeerLostError) as raised:
        fetch.wait(PATIENCE)
    assert raised.value.peer == 1


@pytest.mark.parametrize("restarted", [1, 2])
def test_a_restarted_publisher_can_publish_its_part_again(job, provider, restarted):
    nodes, whole = job(3, elastic=True), torch.rand(4, 4)
    published = publish_rows(nodes[1:], 1, whole)
    published[0].ready(PATIENCE)
    nodes[restarted].close(PATIENCE)
    with railcast.join(rank=restarted, **job.settings) as node:
        for other in nodes[0], nodes[3 - restarted]:
            assert other.next_arrival(PATIENCE) == restarted
        ours = {"w": part(whole, 0, restarted - 1, 2)}
        node.publish("w", 1, ours, ranks=[1, 2]).ready(PATIENCE)
        assert torch.equal(nodes[0].fetch("w", 1, PATIENCE).arrays["w"], whole)


def test_a_restarted_publisher_neither_has_its_old_part_nor_can_change_it(job):
    nodes, whole = job(3, elastic=True), torch.rand(4, 4)
    published = publish_rows(nodes[1:], 1, whole)
    published[0].ready(PATIENCE)
    nodes[2].close(PATIENCE)
    with railcast.join(rank=2, **job.settings) as node:
        for other in nodes[:2]:
            assert other.next_arrival(PATIENCE) == 2
        with pytest.raises(railcast.PeerLostError, match="rank 2 has been replaced"):
            nodes[0].fetch("w", 1, PATIENCE)
        changed = node.publish("w", 1, {"w": part(whole + 1, 0, 1, 2)}, ranks=[1, 2])
        with pytest.raises(railcast.MismatchError, match="rank 2 has been restarted"):
            changed.ready(PATIENCE)


def test_a_destination_whose_elements_overlap_is_named(job):
    [node] = job(1)
    with pytest.raises(railcast.InvalidError, match=r'"bias".* may overlap'):
        node.fetch("w", timeout=PATIENCE, out={"bias": torch.zeros(1).expand(4)})


def test_any_publisher_that_withdraws_waits_for_the_fetches_that_have_started(job):
    nodes, whole = job(3), torch.rand(6000, 4000)
    published = publish_rows(nodes[:2], 1, whole)
    fetch = nodes[2].ifetch("w")
    while received(nodes[2], 1) < 1 << 20:
        pass
    published[1].withdraw(PATIENCE)
    expected = whole.clone()
    whole[3000:] = 0
    assert torch.equal(fetch.wait(PATIENCE).arrays["w"], expected)
    with pytest.raises(railcast.GoneError):
        nodes[2].fetch("w", 1, PATIENCE)


@pytest.mark.parametrize(
    ("second", "why"),
    [
        (Shard(np.ones((1, 4)), (3, 0), (4, 4)), r'no rank publishes \[2:3, 0:4\] of "w"'),
        (Shard(np.ones((3, 4)), (1, 0), (4, 4)), r'\[0:2, 0:4\] of "w" and rank 1 .* overlap'),
        (Shard(np.ones((2, 4)), (2, 0), (5, 4)), r'"w" is f64\[4, 4\] on rank 0, but f64\[5, 4\]'),
        (Shard(np.ones((2, 4), "f"), (2, 0), (4, 4)), r'"w" is f64\[4, 4\] on rank 0, but f32'),
        (
            [Shard(np.zeros((2, 4)), (row, 0), (4, 4)) for row in (0, 2)],
            r'ranks 0 and 1 publish different values for \[0:2, 0:4\] of "w"',
        ),
    ],
)
def test_parts_that_do_not_fit_are_an_error_that_names_the_tensor(job, second, why):
    nodes = job(3)
    first = nodes[0].publish("w", 1, {"w": Shard(np.ones((2, 4)), (0, 0), (4, 4))}, ranks=[0, 1])
    nodes[1].publish("w", 1, {"w": second}, ranks=[0, 1])
    for attempt in lambda: first.ready(PATIENCE), lambda: nodes[2].fetch("w", timeout=PATIENCE):
        with pytest.raises(railcast.MismatchError, match=why):
            attempt()


def test_a_lone_publishers_mistakes_are_refused_at_once_and_cost_no_version(pair):
    for shard, why in [
        (Shard(np.ones(2), [0], [3]), r'no rank publishes \[2:3\] of "w"'),
        (Shard(np.ones(2), [2], [3]), "no shard of shape"),
        (Shard(np.ones(2), [0]), "without the whole tensor's shape"),
    ]:
        with pytest.raises(railcast.InvalidError, match=why):
            pair[0].publish("w", 1, {"w": shard})
    for how, why in ({"ranks": [1]}, "not among"), ({"dtype": torch.int8}, "not to i8"):
        with pytest.raises(railcast.InvalidError, match=why):
            pair[0].publish("w", 1, np.ones(2), **how)
    pair[0].publish("w", 1, np.ones(2)).ready(PATIENCE)


@pytest.mark.parametrize(
    "misfit",
    [
        {"b": Shard(torch.zeros(2, 4), (3, 0))},
        {"b": Shard(torch.zeros(4), (0,))},
        {"b": Shard(torch.zeros(2, 4), (0, 0), (5, 4))},
        {"b": torch.zeros(4, 4, dtype=torch.float64)},
        {"b": torch.zeros(4, 4, dtype=torch.int32)},
        {"b": torch.zeros(2, 8)},
        {"bb": torch.zeros(4, 4)},
    ],
)
def test_a_misfit_is_found_before_anything_is_written(pair, misfit):
    good = torch.zeros(5)
    with pair[0].publish("w", 1, {"a": torch.ones(5), "b": torch.ones(4, 4)}):
        with pytest.raises(railcast.MismatchError, match=r'"bb?"') as raised:
            pair[1].fetch("w", timeout=PATIENCE, out={"a": good, **misfit})
        assert not good.any() and not raised.value.out_is_incomplete


def test_fused_and_transposed_views_get_their_bytes_and_no_others(pair):
    wholes = {name: torch.rand(800, 600) for name in ("q", "k", "v", "unused")}
    fused, turned = torch.zeros(400, 1200), torch.zeros(600, 300)
    out = {
        "q": Shard(fused[:, :600], (400, 0)),
        "k": Shard(fused[:, 600:], (0, 0)),
        "v": [Shard(turned.T[:100], (700, 0)), Shard(turned.T[100:], (50, 0))],
    }
    with pair[0].publish("w", 1, wholes):
        pair[1].fetch("w", timeout=PATIENCE, out=out)
    assert torch.equal(fused, torch.cat([wholes["q"][400:], wholes["k"][:400]], 1))
    assert torch.equal(turned.T, torch.cat([wholes["v"][700:], wholes["v"][50:250]]))
    assert received(pair[1]) < 1.01 * (fused.nbytes + turned.nbytes)


def test_weights_that_are_tied_at_both_ends_travel_once(job):
    nodes, whole, out = job(3), torch.rand(1000, 500), torch.zeros(1000, 500)
    for rank in 0, 1:
        state = {name: part(whole, 0, rank, 2) for name in ("embedding", "head")}
        nodes[rank].publish("w", 1, state, ranks=[0, 1])
    nodes[2].fetch("w", timeout=PATIENCE, out={"head": out, "embedding": out})
    assert torch.equal(out, whole) and received(nodes[2]) < 1.01 * whole.nbytes


def test_replicas_share_the_load_and_stand_in_for_each_other(job):
    nodes, whole = job(4), torch.rand(4000, 3000)
    for node in nodes[:3]:
        node.publish("w", 1, whole, ranks=range(3))
    nodes[3].fetch("w", timeout=PATIENCE).withdraw(PATIENCE)
    assert all(received(nodes[3], rank) > whole.nbytes / 6 for rank in range(3))
    nodes[1].close(PATIENCE)
    assert torch.equal(nodes[3].fetch("w", timeout=PATIENCE).arrays, whole)


def test_fetchers_with_different_shards_relay_what_they_share(job):
    nodes, whole = job(7), torch.rand(3000, 2000)
    cuts = [(1, 0, 2), (1, 1, 2), (0, 0, 3), (0, 1, 3), (0, 2, 3)]
    outs = [part(torch.zeros_like(whole), *cut) for cut in cuts]
    fetches = [node.ifetch("w", out={"w": out}) for node, out in zip(nodes[2:], outs, strict=True)]
    published = publish_rows(nodes[:2], 1, whole)
    versions = [fetch.wait(PATIENCE) for fetch in fetches]
    for version, cut in zip(versions, cuts, strict=True):
        assert torch.equal(version.arrays["w"].array, part(whole, *cut).array)
    published[0].withdraw(PATIENCE)
    assert sent(nodes[0]) + sent(nodes[1]) < 1.02 * whole.nbytes


def every_kind_of(dtype):
    """All values of 16 bits. Of fp32, all exponents with the mantissas at which rounding turns."""
    high = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if dtype != torch.float32:
        return high.to(torch.int16).view(dtype)
    low = [0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    return (high[:, None] << 16 | torch.tensor(low, dtype=torch.int32)).view(dtype)


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.permutations(FLOATS, 2)))
@pytest.mark.parametrize("at_publisher", [False, True])
def test_casts_are_pytorchs_and_the_shorter_type_travels(pair, ours, theirs, at_publisher):
    values = every_kind_of(ours)
    expected, out = values.to(theirs), torch.zeros(values.shape, dtype=theirs)
    with pair[0].publish("w", 1, values, dtype=theirs if at_publisher else None):
        pair[1].fetch("w", timeout=PATIENCE, out=out)
    # PyTorch's own NaNs differ from one processor to another.
    numbers = ~expected.isnan()
    assert torch.equal(out.isnan(), ~numbers)
    assert torch.equal(bits(out[numbers]), bits(expected[numbers]))
    assert at_publisher or received(pair[1]) < 1.05 * 2 * values.numel()


def test_a_relay_never_passes_on_what_it_has_rounded_another_way(job):
    nodes, whole = job(4), torch.rand(500, 500)
    with nodes[0].publish("w", 1, whole):
        versions = []
        for node, dtype in zip(nodes[1:], reversed(FLOATS), strict=True):
            versions.append(node.fetch("w", 1, PATIENCE, out=torch.zeros_like(whole, dtype=dtype)))
            assert torch.equal(versions[-1].arrays, whole.to(dtype))


def train(whole):
    """Changes one element in fifty."""
    whole += torch.rand_like(whole) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_only_changes_travel_across_resharding_and_relays(job, dtype):
    nodes, whole = job(6), torch.rand(2000, 1500)
    cuts = [(1, 0, 2), (1, 1, 2), (1, 0, 2), (0, 1, 3)]
    outs = [{"w": part(torch.zeros_like(whole, dtype=dtype), *cut)} for cut in cuts]
    versions = [None] * 4
    for number in 1, 2, 3:
        train(whole)
        before = [received(node) for node in nodes[2:]]
        publish_rows(nodes[:2], number, whole, dtype=torch.bfloat16, delta=True)
        readers = zip(nodes[2:], outs, versions, strict=True)
        fetches = [node.ifetch("w", number, out=out, base=base) for node, out, base in readers]
        versions = [fetch.wait(PATIENCE) for fetch in fetches]
        for node, out, cut, start in zip(nodes[2:], outs, cuts, before, strict=True):
            expected = part(whole.bfloat16(), *cut).array
            assert torch.equal(out["w"].array, expected.to(dtype))
            assert number == 1 or received(node) - start < 0.06 * expected.nbytes


@pytest.mark.parametrize("fault", ["changed", "older", "claimed", "unknown", "dense", "reshaped"])
def test_a_wrong_or_useless_base_falls_back_to_all_the_bytes(pair, fault):
    whole, out = torch.rand(1000, 1500), torch.zeros(1000, 1500)
    pair[0].publish("w", 1, whole, delta=True)
    pair[1].fetch("w", timeout=PATIENCE, out=out)
    if fault == "changed":
        out[500, 7] += 1
    elif fault == "dense":
        whole += 1
    elif fault == "reshaped":
        whole, out = whole.view(1500, 1000), out.view(1500, 1000)
    for number in [2, 3] if fault in ("older", "claimed") else [2]:
        train(whole)
        pair[0].publish("w", number, whole, delta=True)
    base = {"claimed": 2, "unknown": 77}.get(fault, 1)
    assert pair[1].fetch("w", timeout=PATIENCE, out=out, base=base).number == number
    assert torch.equal(out, whole)
