"""Broadcasts, groups and pages."""

import numpy as np
import pytest
import torch
from conftest import PATIENCE

import railcast

PAGE = 1 << 16


def everywhere(nodes, arrays, root=0):
    started = [node.ibroadcast(ours, root) for node, ours in zip(nodes, arrays, strict=True)]
    return [operation.wait(PATIENCE) for operation in started]


def model(*, tied):
    embedding, head = torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500)
    if tied:
        head.weight = embedding.weight
    return torch.nn.Sequential(embedding, torch.nn.BatchNorm1d(64), head).bfloat16()


def test_a_state_dict_updates_every_model(job):
    models = [model(tied=True), model(tied=True), model(tied=False)]
    states = [each.state_dict() for each in models]
    returned = everywhere(job(4), [*states, None], root=1)
    assert all(theirs is ours for theirs, ours in zip(returned, states, strict=False))
    assert list(returned[3]) == list(states[1])
    for state in [*(each.state_dict() for each in models), returned[3]]:
        torch.testing.assert_close(dict(state), dict(states[1]), rtol=0, atol=0)
    assert models[0][2].weight is models[0][0].weight


def test_weights_that_are_tied_only_at_the_receiver_must_be_equal(job):
    nodes, root, tied = job(3), model(tied=False), model(tied=True)
    states = [root.state_dict(), tied.state_dict(), None]
    sending, refusing, receiving = (n.ibroadcast(s) for n, s in zip(nodes, states, strict=True))
    with pytest.raises(railcast.MismatchError, match=r"0\.weight.*2\.weight"):
        refusing.wait(PATIENCE)
    with pytest.raises(railcast.IncompleteError, match=r"0\.weight.*2\.weight"):
        sending.wait(PATIENCE)
    assert torch.equal(receiving.wait(PATIENCE)["2.weight"], root[2].weight)

    root[2].weight.data.copy_(root[0].weight)
    everywhere(nodes, states)
    torch.testing.assert_close(tied.state_dict(), root.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["plain", "pooled", "staged"])
@pytest.mark.parametrize("rows", [4, 3000])
def test_destinations_that_overlap_in_any_way_must_agree(pair, kind, rows):
    def views(matrix):
        return {"left": matrix[:, :300], "right": matrix[:, 300:], "end": matrix[-2:, 500:].T}

    truth = np.arange(rows * 600.0).reshape(rows, 600)
    make = pair[1].alloc if kind == "pooled" else np.zeros
    ours = make(truth.shape, ">f8" if kind == "staged" else "f8")
    sent = {name: view.copy() for name, view in views(truth).items()}
    everywhere(pair, [sent, views(ours)])
    assert (ours == truth).all()

    sent["end"][-1, -1] += 1
    sending = pair[0].ibroadcast(sent)
    with pytest.raises(railcast.MismatchError, match=r"right.*end"):
        pair[1].broadcast(views(ours), timeout=PATIENCE)
    with pytest.raises(railcast.IncompleteError):
        sending.wait(PATIENCE)


@pytest.mark.parametrize("shape", [(4, 3, 2), (3, 2, 4), (4, 6)])
def test_a_permuted_destination_is_a_mismatch(pair, shape):
    sending, ours = pair[0].ibroadcast(np.ones((2, 3, 4))), np.zeros(shape)
    with pytest.raises(railcast.MismatchError, match=r"\[2, 3, 4\]"):
        pair[1].broadcast(ours, timeout=PATIENCE)
    with pytest.raises(railcast.IncompleteError):
        sending.wait(PATIENCE)
    assert not ours.any()


def test_a_lone_array_and_a_mixed_dict_come_as_they_were_sent(pair):
    assert everywhere(pair, [np.arange(4), None])[1].tolist() == [0, 1, 2, 3]
    assert everywhere(pair, [np.arange(4), torch.zeros(2, 2).long()])[1].tolist() == [
        [0, 1],
        [2, 3],
    ]
    assert everywhere(pair, [{}, None])[1] == {}
    got = everywhere(pair, [{"": np.zeros((0, 2)), "t": torch.ones(2), "b": b"x"}, None])[1]
    assert [type(value) for value in got.values()] == [np.ndarray, torch.Tensor, bytes]
    assert got[""].shape == (0, 2)


def test_a_rank_that_does_not_fit_fails_alone(job):
    nodes, small = job(3), np.zeros(3)
    root, unfit, fit = (
        n.ibroadcast(a) for n, a in zip(nodes, [np.ones(4), small, None], strict=True)
    )
    with pytest.raises(railcast.MismatchError, match=r"32 bytes.*24 bytes"):
        unfit.wait(PATIENCE)
    with pytest.raises(railcast.IncompleteError) as incomplete:
        root.wait(PATIENCE)
    assert list(incomplete.value.failures) == [1]
    assert fit.wait(PATIENCE).all() and not small.any()


@pytest.mark.parametrize("refused", [0, 1])
def test_a_refused_call_keeps_its_place_in_the_order(pair, refused):
    other = pair[1 - refused].ibroadcast({"w": np.zeros(2)})
    with pytest.raises(railcast.UnsupportedError, match="'extra': a set"):
        pair[refused].broadcast({"w": np.zeros(2), "extra": set()})
    with pytest.raises(railcast.Error, match=f"rank {refused}.*extra.*a set") as failure:
        other.wait(PATIENCE)
    assert not isinstance(failure.value, TimeoutError)
    assert everywhere(pair, [np.arange(2), None])[1].tolist() == [0, 1]


class Interrupting:
    def __dlpack__(self, **options):
        raise KeyboardInterrupt


@pytest.mark.parametrize("refused", [0, 1])
def test_a_call_that_fails_in_any_other_way_keeps_its_place_too(pair, refused):
    for arrays, error in [
        (Interrupting(), KeyboardInterrupt),
        (torch.zeros([1] * 65), railcast.InvalidError),
        ({"\ud800": np.zeros(2)}, UnicodeError),
    ]:
        other = pair[1 - refused].ibroadcast(np.zeros(2))
        with pytest.raises(error):
            pair[refused].broadcast(arrays, timeout=PATIENCE)
        with pytest.raises(railcast.Error, match=f"rank {refused}"):
            other.wait(PATIENCE)
    assert everywhere(pair, [np.arange(2), None])[1].tolist() == [0, 1]


@pytest.mark.parametrize("root", [-1, 2, 1 << 40, "0"])
def test_a_call_with_no_such_root_keeps_its_place(pair, root):
    sending = pair[0].ibroadcast(np.zeros(2))
    with pytest.raises(railcast.InvalidError, match="rank"):
        pair[1].broadcast(None, root)
    with pytest.raises(railcast.IncompleteError):
        sending.wait(PATIENCE)
    assert everywhere(pair, [np.arange(2), None])[1].tolist() == [0, 1]


def test_a_group_broadcasts_without_the_others(job):
    _, first, second = job(3)
    group = first.group({2, 1})
    receiving = group.ibroadcast(None, root=2)
    second.group([1, 2]).broadcast(np.arange(3), 2, PATIENCE)
    assert (group.ranks, receiving.wait(PATIENCE).tolist()) == ([1, 2], [0, 1, 2])


def test_pages_that_would_put_different_bytes_in_one_place_are_refused(pair):
    handle, ours = (
        pair[0].expose(np.arange(100, dtype="u1"), writable=True).handle,
        np.zeros(100, "u1"),
    )
    with pytest.raises(railcast.InvalidError, match=r"bytes 0 and 50 .* byte 9"):
        pair[1].read_pages(handle, [(9, 50, 10), (0, 0, 10)], ours)
    with pytest.raises(railcast.InvalidError, match="both be put"):
        pair[1].write_pages(handle, [(0, 5, 10), (20, 5, 10)], ours)
    pair[1].read_pages(handle, [(0, 10, 9), (4, 14, 9), (0, 10, 9), (13, 10, 1)], ours, PATIENCE)
    assert ours[:15].tolist() == [*range(10, 23), 10, 0]


@pytest.mark.parametrize("pooled", [False, True])
def test_pages_are_written_and_read(pair, pooled):
    owner, user = pair
    cache, ours = ((node.alloc if pooled else np.zeros)((8, PAGE), np.uint8) for node in pair)
    ours[:] = np.arange(1, 9)[:, None]
    with owner.expose(cache, writable=True) as region:
        owner.send(1, "handle", region.handle)
        handle = user.recv(0, "handle", timeout=PATIENCE)
        pages = np.array([[0, 5, 1], [3, 1, 2]]) * PAGE
        user.write_pages(handle, pages, ours, PATIENCE, notify=("done", b"!"), step=4)
        assert owner.recv(1, "done", timeout=PATIENCE, step=4) == b"!"
        assert (cache == np.array([0, 4, 5, 0, 0, 1, 0, 0])[:, None]).all()

        cache[7] = 9
        assert user.read_pages(handle, [(PAGE, 7 * PAGE, PAGE)], ours, PATIENCE) is ours
        assert (ours == np.array([1, 9, 3, 4, 5, 6, 7, 8])[:, None]).all()
        for bad in [(0, 8 * PAGE, 1)], [(8 * PAGE, 0, 1)], [(0, -1, 1)], [(0, 1)], [(0, 0.5, 1)]:
            with pytest.raises(railcast.InvalidError):
                user.read_pages(handle, bad, ours, PATIENCE)
    with pytest.raises(railcast.GoneError):
        user.write_pages(handle, pages, ours, PATIENCE)

    handle = owner.expose(cache).handle
    cache[0] = 7
    assert (user.read_pages(handle, [(0, 0, PAGE)], ours, PATIENCE)[0] == 7).all()
    with pytest.raises(ValueError, match="read-only"):
        user.write_pages(handle, pages, ours)
    with pytest.raises(ValueError, match="contiguous"):
        user.read_pages(owner.expose(cache[:, ::2]).handle, [(0, 0, 1)], ours)
    with pytest.raises(ValueError, match="contiguous"):
        user.read_pages(handle, [(0, 0, 1)], ours[:, ::2])
