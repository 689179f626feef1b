"""The encoder and the receiver, with nothing but files between them."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl.sync import Encoder, Receiver, UpdateError, parts, receiver

STORED = Path(__file__).with_name("format_1")


def bits(x):
    return x.reshape(-1).view(torch.uint8)


def stepped(weights, density, seed):
    """New bit patterns in some places: NaNs, infinities and negative zeros among them."""
    generator, changed = torch.Generator().manual_seed(seed), {}
    for name, x in weights.items():
        table = bits(x.clone()).view(-1, x.element_size())
        rows = torch.rand(len(table), generator=generator) < density
        table[rows] = torch.randint(256, table[rows].shape, generator=generator, dtype=torch.uint8)
        changed[name] = table.view(x.dtype).view(x.shape)
    return changed


class Link:
    def __init__(self, folder, *options, senders=1, **receiving):
        torch.manual_seed(0)
        self.weights = {
            "wide": torch.randn(300, 500).bfloat16(),
            "bias": torch.randn(33),
            "count": torch.tensor(7),
            "half": torch.randn(5, 3, 2).half(),
        }
        self.folder, self.draft, self.sent = Path(folder), torch.randn(9), 0
        (self.folder / "source").mkdir()
        (self.folder / "source/config.json").write_text("{}")
        save_file(self.weights, self.folder / "source/a.safetensors")
        save_file({"draft": self.draft}, self.folder / "source/b.safetensors")
        self.encoders = [Encoder(*options, sender=n, senders=senders) for n in range(senders)]
        self.receiver = Receiver(self.folder / "source", self.folder / "local", **receiving)

    def encode(self, version, full=False):
        paths, named = [], list(self.weights.items())
        for sender, encoder in enumerate(self.encoders):
            for part in encoder.encode(named[sender :: len(self.encoders)], version, full):
                self.sent += 1
                paths.append(self.folder / f"{self.sent}.delta")
                paths[-1].write_bytes(part)
        return paths

    def deliver(self, paths, version):
        receipts = self.receiver.apply(paths, version)
        for encoder in self.encoders:
            encoder.commit(receipts)
        self.assert_holds(self.weights)
        assert self.receiver.version == version

    def sync(self, version, density=0.03, full=False):
        self.weights = stepped(self.weights, density, version)
        self.deliver(paths := self.encode(version, full), version)
        return paths

    def assert_holds(self, weights):
        held = load_file(self.receiver.folder / "a.safetensors")
        assert all(torch.equal(bits(held[name]), bits(x)) for name, x in weights.items())
        assert torch.equal(load_file(self.receiver.folder / "b.safetensors")["draft"], self.draft)
        assert (self.receiver.folder / "config.json").exists()

    def assert_refused(self, paths, version, message):
        held = {n: x.clone() for n, x in load_file(self.receiver.folder / "a.safetensors").items()}
        with pytest.raises(UpdateError, match=message):
            self.receiver.apply(paths, version)
        self.assert_holds(held)


@pytest.fixture
def link(tmp_path):
    """Two senders with several parts each, at version 1."""
    link = Link(tmp_path, "deltas_zstd", 8000, senders=2)
    link.sync(0, density=0)
    link.first = link.sync(1)
    link.weights = stepped(link.weights, 0.03, 2)
    return link


@given(
    encoding=st.sampled_from(parts.ENCODINGS),
    buffer_size=st.sampled_from([40_000, 100_001, 1 << 20]),
    chunk_bytes=st.sampled_from([1025, 1 << 20]),
    senders=st.integers(1, 5),
    densities=st.lists(st.sampled_from([0, 1e-5, 0.03, 0.5, 1]), min_size=1, max_size=3),
)
def test_every_update_is_bit_exact(encoding, buffer_size, chunk_bytes, senders, densities):
    with tempfile.TemporaryDirectory() as folder:
        link = Link(folder, encoding, buffer_size, senders=senders, chunk_bytes=chunk_bytes)
        assert sum(path.stat().st_size for path in link.sync(0, density=0)) < 4000
        for version, density in enumerate(densities, 1):
            paths = link.sync(version, density)
            assert max(path.stat().st_size for path in paths) < buffer_size + 4000


@pytest.mark.parametrize("gap", [65_535, 65_536, 149_998])
def test_a_gap_past_sixteen_bits(tmp_path, gap):
    link = Link(tmp_path, "deltas")
    link.sync(0, density=0)
    link.weights["wide"].view(-1)[[0, gap + 1]] += 1
    link.deliver(link.encode(1), 1)
    assert link.encoders[0].changed == 2


def test_three_percent_compresses_twenty_times():
    torch.manual_seed(0)
    weights = (torch.randn(1 << 20) * 0.02).bfloat16()
    moved = (weights.view(torch.int16) + (torch.rand(len(weights)) < 0.03)).view(torch.bfloat16)
    encoder = Encoder("deltas_zstd")
    (first,) = encoder.encode([("w", weights)], 0)
    encoder.commit({0: parts.receipt(0, [change.span for change in parts.unpack(first)[1]])})
    assert weights.nbytes / sum(map(len, encoder.encode([("w", moved)], 1))) >= 20


def test_any_damage_to_a_part_changes_nothing(link):
    paths = link.encode(2)
    whole = paths[-2].read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (*range(30), len(whole) - 1)
    ]
    for damaged in (*flipped, b"", whole[:9], whole[:30], whole[:-1], whole + b"\0"):
        paths[-2].write_bytes(damaged)
        link.assert_refused(paths, 2, "damaged")
    paths[-2].write_bytes(whole)
    link.deliver(paths[::-1], 2)


def test_missing_and_repeated_parts(link):
    paths = link.encode(2)
    assert len(paths) > 3
    for at in range(len(paths)):
        link.assert_refused(paths[:at] + paths[at + 1 :], 2, "lacks a part")
        link.assert_refused([*paths, paths[at]], 2, "has one twice")
    link.assert_refused([], 2, "lacks a part")
    link.assert_refused([*paths, link.folder / "gone"], 2, "No such file")
    link.deliver(paths, 2)


def test_repeated_and_out_of_order_updates(link, tmp_path):
    link.assert_refused(link.first, 1, "builds on version 0, and 1 is here")
    link.assert_refused(link.first, 2, "belongs to version 1")
    link.deliver(second := link.encode(2), 2)
    third = link.sync(3)
    link.receiver = Receiver(tmp_path / "source", tmp_path / "restarted")
    link.assert_refused(third, 3, "builds on version 2, and None is here")
    link.assert_refused(second, 2, "builds on version 1")
    link.sync(4, full=True)
    link.sync(5)


def test_the_base_advances_only_on_a_receipt(link):
    link.encode(2)  # Lost on the way.
    for receipts in ({}, {0: "0" * 32}):
        with pytest.raises(UpdateError, match="other weights"):
            link.encoders[0].commit(receipts)
    assert link.encoders[0].version == 1
    link.sync(3)
    assert link.encoders[0].changed < 0.07 * link.encoders[0].total


def test_a_resumed_trainer_is_found_out(link):
    link.encoders = [Encoder()]
    link.assert_refused(link.encode(7), 7, "is not what it builds on")
    link.sync(7, full=True)
    link.sync(8)


def test_a_checkpoint_that_rotted_is_found_out(link):
    with (link.receiver.folder / "a.safetensors").open("r+b") as file:
        file.seek(100_000)
        file.write(b"rot!")
    link.assert_refused(link.encode(2), 2, "wide is not what it builds on")
    link.sync(2, full=True)


def test_a_wrong_result_is_found_before_it_is_written(link):
    paths = link.encode(2)
    header, changes = parts.unpack(paths[0].read_bytes())
    changes[0].values = changes[0].values + 1
    paths[0].write_bytes(parts.pack(header, changes))
    link.assert_refused(paths, 2, "would give a wrong")


def test_another_model_is_refused(link):
    link.weights["bias"] = link.weights["bias"].bfloat16()
    link.assert_refused(link.encode(2, full=True), 2, r"has no bias of BF16 \[33\]")


def test_no_engine_can_start_on_a_half_written_folder(link, monkeypatch):
    paths, write = link.encode(2), receiver.Receiver._write
    with monkeypatch.context() as patch:
        patch.setattr(
            receiver.Receiver,
            "_write",
            lambda self, path: write(self, path if path == paths[0] else link.folder / "gone"),
        )
        with pytest.raises(UpdateError, match="failed"):
            link.receiver.apply(paths, 2)
    assert not (link.receiver.folder / "config.json").exists()
    with pytest.raises(UpdateError, match="None is here"):
        link.receiver.apply(paths, 2)
    link.sync(2, full=True)


def test_bad_arguments(tmp_path):
    with pytest.raises(AdapterError, match="Use one of"):
        Encoder("gzip")
    with pytest.raises(AdapterError, match="no safetensors"):
        Receiver(tmp_path, tmp_path / "local")
    with pytest.raises(AdapterError, match="Cannot copy"):
        Receiver(Link(tmp_path).folder / "source", tmp_path / "local")


def test_updates_stored_in_format_1_open(tmp_path):
    """A full one, then one in each encoding. These files are never written again."""
    (tmp_path / "source").mkdir()
    weights = torch.arange(200).bfloat16()
    save_file({"w": torch.zeros_like(weights)}, tmp_path / "source/model.safetensors")
    held = Receiver(tmp_path / "source", tmp_path / "local")
    for version in range(4):
        weights[[version, 100 + 7 * version]] = -1.5
        held.apply([STORED / f"{version}.delta"], version)
        assert torch.equal(load_file(held.folder / "model.safetensors")["w"], weights)


def test_a_tensor_in_two_files_is_refused_before_any_copy(tmp_path):
    for name in ("model", "model-old"):
        save_file({"twice": torch.zeros(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(AdapterError, match="twice in both"):
        Receiver(tmp_path, tmp_path / "local")
    assert not (tmp_path / "local").exists()
