"""A stranger's offers: what they pack is what is kept, and their faults are their own."""

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from fxgraft import graph
from fxgraft.measure import MIB, peak_memory
from fxgraft.testing import Host, check_offers, plugin
from support.losses import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::fxgraft.PluginWarning")

aten = torch.ops.aten
BUILT_INS = {"on": {}, "off": {"only": []}}


def to_int8(editor, value):
    largest = editor.call(aten.amax.default, editor.call(aten.abs.default, value), [-1], True)
    scale = editor.call(aten.div.Tensor, editor.call(aten.clamp_min.default, largest, 1e-30), 127)
    steps = editor.call(aten.round.default, editor.call(aten.div.Tensor, value, scale))
    return editor.cast(steps, torch.int8), scale


def from_int8(editor, packed):
    steps, scale = packed
    return editor.call(aten.mul.Tensor, editor.cast(steps, torch.float32), scale)


def int8(tolerance=0.1, share=0.74, apply=lambda node: graph.save_as(node, to_int8, from_int8)):
    def offer(node):
        frees, seconds = share * graph.nbytes(node), graph.seconds([node]) / 100
        return fxgraft.Offer(
            "compress", [node], frees, seconds, lambda: apply(node), tolerance=tolerance
        )

    def memory_offers(saved):
        tensors = filter(graph.is_tensor, saved)
        return [offer(node) for node in tensors if graph.value(node).dtype == torch.float32]

    return plugin("int8", memory_offers=memory_offers)


def sines(x, weights):
    for weight in weights:
        x = (x @ weight).sin()
    return x.square().mean()


def inputs(rows, width, layers):
    weights = [(torch.randn(width, width) / width**0.5).requires_grad_() for _ in range(layers)]
    return torch.randn(rows, width), weights


def training(fn, x, weights):
    return (loss := fn(x, weights)), torch.autograd.grad(loss, weights)


def budgeted(peak, *plugins, **options):
    options = {"budget.peak": peak, "plugins": plugins, "on_error": "raise"} | options
    return torch.compile(sines, backend="fxgraft", options=options)


@pytest.mark.parametrize("built_ins", BUILT_INS)
def test_what_an_offer_packs_is_what_is_kept(built_ins):
    given, compiled = inputs(8192, 128, 12), budgeted("48MiB", int8(), **BUILT_INS[built_ins])
    with fxgraft.record() as report:
        assert_same(training(compiled, *given), training(sines, *given), 0.05)
    assert "int8's offers to compress" in str(report) and "nothing fits" not in str(report)
    assert peak_memory(lambda: training(compiled, *given)) <= 48 * MIB


def test_no_value_is_packed_twice(no_codegen):
    packed = []

    def apply(node):
        packed.append(graph.shape(node))
        graph.save_as(node, to_int8, from_int8)

    training(budgeted("min", int8(apply=apply), only=[]), *inputs(512, 32, 4))
    assert set(packed) == {(512, 32)}


@pytest.mark.parametrize("built_ins", BUILT_INS)
@pytest.mark.parametrize(("tolerance", "is_kept"), [(0.1, True), (1e-6, False), (None, False)])
def test_verify_holds_a_lossy_offer_to_its_tolerance(no_codegen, built_ins, tolerance, is_kept):
    options = {"verify": True, "on_error": "warn", "reproducers": False} | BUILT_INS[built_ins]
    given = inputs(512, 32, 4)
    with fxgraft.record() as report:
        actual = training(budgeted("min", int8(tolerance), **options), *given)
    assert [r.plugin for r in report.remarks if r.status == "failed"] == ["int8"] * (not is_kept)
    assert ("int8's offers to compress" in str(report)) == is_kept
    assert_same(actual, training(sines, *given), 0.05 if is_kept else 1e-5)


def raising(node):
    graph.save_as(node, to_int8, from_int8)
    raise ZeroDivisionError("half way")


def changing_a_shape(node):
    graph.save_as(node, to_int8, lambda editor, packed: packed[1])


FAULTY = {
    "raises": int8(apply=raising),
    "changes a shape": int8(apply=changing_a_shape),
    "frees more than there is": int8(share=2),
    "frees no number": int8(share=float("nan")),
}


@pytest.mark.parametrize("built_ins", BUILT_INS)
@pytest.mark.parametrize("fault", FAULTY)
def test_a_bad_offer_is_blamed_on_its_own_plugin(no_codegen, built_ins, fault):
    options = {"on_error": "warn", "reproducers": False} | BUILT_INS[built_ins]
    given = inputs(512, 32, 4)
    with fxgraft.record() as report:
        actual = training(budgeted("min", FAULTY[fault], **options), *given)
    assert_same(actual, training(sines, *given))
    [failure] = [remark for remark in report.remarks if remark.status == "failed"]
    assert failure.plugin == "int8" and "Traceback" in failure.data["traceback"]
    assert any("peak_bytes" in remark.data for remark in report.remarks)


def test_check_offers_gives_the_claimed_and_the_measured_bytes():
    figures = check_offers(Host(int8()), sines, *inputs(256, 128, 3))
    assert {claimed for claimed, _ in figures} == {int(0.74 * 256 * 128 * 4)}
    assert min(freed for _, freed in figures) == 256 * (3 * 128 - 4)


@pytest.mark.parametrize(
    ("offers", "message"),
    [
        (int8(share=0.99), r"claims to free \d+ bytes, and frees \d+"),
        (int8(apply=lambda node: None), "and frees 0"),
        (int8(tolerance=1e-6), "mean error"),
        (int8(tolerance=None), "is off by"),
        (plugin("idle", memory_offers=lambda: []), "made no offer"),
    ],
)
def test_check_offers_finds_a_false_claim(offers, message):
    with pytest.raises(AssertionError, match=message):
        check_offers(Host(offers), sines, *inputs(256, 128, 3))


@pytest.mark.parametrize("name", ["remat", "chunking"])
def test_the_offers_of_the_built_ins_free_what_they_claim(name):
    def loss(x, up, head):
        return F.cross_entropy(F.gelu(x @ up) @ head, labels)

    labels, shapes = torch.randint(1024, (1024,)), [(1024, 16), (16, 32), (32, 1024)]
    assert check_offers(Host(name), loss, *(torch.randn(s, requires_grad=True) for s in shapes))
