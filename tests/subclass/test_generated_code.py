"""The built-in's wrappers, run on layouts that are made here, with no compile."""

import dataclasses
import random
import traceback
import weakref

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

from fxgraft.testing import Host, check_wrapper_spec
from fxgraft.testing.reference import reference_flatten, reference_rebuild, reference_wrapper
from fxgraft.wrappers import Frozen, Opaque, Plain, Spec, Subclass
from support.subclasses import Named, generated, two, two_layout

NAMES = [
    "a",
    "_b",
    "a b",
    "class",
    "q'x",
    '"',
    "µ",
    "μ",
    "",
    "1",
    "x\ny",
    "{x}",
    "\\",
    "None",
    "__c",
]


def forward(inputs=(), outputs=(), saved=0, graph=lambda flat: flat):
    return generated(Spec("forward", tuple(inputs), tuple(outputs), saved), graph)


class Box:
    """A stand-in for a subclass, which keeps what it was built from."""

    def __init__(self, parts, metadata, size, stride):
        vars(self).update(parts)
        self.made_of = (dict(parts), metadata, tuple(size), tuple(stride))

    def size(self, dim=slice(None)):
        return self.made_of[2][dim]

    def stride(self, dim=slice(None)):
        return self.made_of[3][dim]

    @classmethod
    def __tensor_unflatten__(cls, *arguments):
        return cls(*arguments)


# Two of them share a name, and none of the names is fit for source code.
BOXES = [type(name, (Box,), {}) for name in ("a box", "a box", "µ\n", "9", "len")]


class Collective(AsyncCollectiveTensor):
    def trigger_wait(self):
        self.waits = getattr(self, "waits", 0) + 1
        return self.elem


def describe(value):
    if isinstance(value, Box):
        parts, *rest = value.made_of
        return type(value), [(name, describe(part)) for name, part in parts.items()], rest
    return id(value) if isinstance(value, torch.Tensor) else value


class RandomLayouts:
    """Draws a layout together with a value that fits it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.inner_dims = seed % 2 == 1  # the convention of torch 2.14 and later

    def several(self, inputs):
        count = self.random.choice([0, 1, 2, 5, 12])
        pairs = [self.outermost(inputs) for _ in range(count)]
        return tuple(layout for layout, _ in pairs), [value for _, value in pairs]

    def outermost(self, inputs):
        kind = self.random.choice(["plain", "plain", "subclass", "frozen", "wait"])
        if kind == "subclass":
            return self.subclass(3, *self.extents(), inputs)
        if inputs and kind == "frozen":
            return Frozen(), self.random.choice([None, two(2)])
        if inputs and kind == "wait":
            return Plain(wait=True), self.random.choice([torch.ones(1), Collective(torch.ones(1))])
        return Plain(), self.random.choice([torch.ones(1), None, self.random.randrange(99)])

    def extents(self):
        rank = self.random.randrange(4)
        return [tuple(self.random.sample(range(2, 30), rank)) for _ in range(2)]

    def dims(self, rank):
        return tuple(dim for dim in range(rank) if self.random.random() < 0.4)

    def subclass(self, depth, size, stride, inputs):
        same = self.inner_dims and self.random.random() < 0.5
        layouts, values = {}, {}
        for name in self.random.sample(NAMES, self.random.randrange(4)):
            extents = (size, stride) if same else self.extents()
            kind = self.random.choice(["tensor", "tensor", "opaque", "subclass"])
            if kind == "opaque":
                layouts[name], values[name] = Opaque(), object()
            elif kind == "subclass" and depth:
                layouts[name], values[name] = self.subclass(depth - 1, *extents, inputs)
            else:
                layouts[name], values[name] = self.tensor(*extents, inputs)
        kind, metadata = self.random.choice(BOXES), self.random.choice([None, 0, {"k": [1]}])
        sizes, strides = (
            tuple(None if dim in symbolic else n for dim, n in enumerate(extent))
            for extent, symbolic in ((size, self.dims(len(size))), (stride, self.dims(len(size))))
        )
        layout = Subclass(
            type=kind,
            parts=layouts,
            size=sizes,
            stride=strides,
            metadata=metadata,
            same_size=same and self.random.random() < 0.8,
            same_stride=same and self.random.random() < 0.8,
        )
        if self.random.random() < 0.5:
            symbols = [f"s{size[dim]}" for dim in layout.symbolic_sizes]
            symbols += [f"s{stride[dim]}" for dim in layout.symbolic_strides]
            layout = dataclasses.replace(layout, symbols=tuple(symbols))
        return layout, kind(values, metadata, size, stride)

    def tensor(self, size, stride, inputs):
        value = torch.empty_strided(size, stride)
        if not self.inner_dims:
            return Plain(), value
        wait = inputs and self.random.random() < 0.3
        layout = Plain(
            symbolic_sizes=self.dims(len(size)), symbolic_strides=self.dims(len(size)), wait=wait
        )
        return layout, Collective(value) if wait and self.random.random() < 0.5 else value


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_layouts_agree_with_the_reference_loop(first):
    for seed in range(first, first + 100):
        draw = RandomLayouts(seed)
        (inputs, args), (outputs, results) = draw.several(True), draw.several(False)
        args += ["seed", "offset"][: draw.random.randrange(3)]
        outs = []
        for layout, value in zip(outputs, results):
            reference_flatten(layout, value, outs)
        saved = [torch.ones(1) for _ in range(draw.random.choice([0, 1, 6]))]
        spec = Spec("forward", inputs, outputs, len(saved))
        seen, container = [], draw.random.choice([list, tuple])

        def graph(flat, seen=seen, returned=container(outs + saved)):  # noqa: B008
            seen.append([describe(value) for value in flat])
            return returned

        given = list(args)
        ours, theirs = generated(spec, graph)(given), reference_wrapper(spec, graph)(list(args))
        assert seen[0] == seen[1] and given == [] and type(ours) is tuple, seed
        expected = [describe(value) for value in results + saved]
        assert list(map(describe, ours)) == list(map(describe, theirs)) == expected, seed

        values = iter(outs)
        gradients = [describe(reference_rebuild(layout, values)) for layout in outputs]
        wrap = generated(Spec("wrap", outputs=outputs))
        assert list(map(describe, wrap(container(outs)))) == gradients, seed


def test_parts_come_in_order_and_then_the_symbolic_sizes_and_strides():
    mesh, data = object(), torch.empty(7, 5)
    parts = {"mesh": Opaque(), "data": Plain(symbolic_sizes=(0,), symbolic_strides=(0,))}
    layout = Subclass(type=Box, parts=parts, size=(None, 3, None), stride=(None, 4, 1))
    box = Box({"data": data, "mesh": mesh}, None, (2, 3, 4), (12, 4, 1))
    flat = forward([layout, Plain()], saved=9)([box, "plain", "rng"])
    assert flat == (mesh, data, 7, 5, 2, 4, 12, "plain", "rng")


def test_a_symbol_is_read_once():
    layout = Subclass(
        type=Box, parts={}, size=(None, None), stride=(None, 1), symbols=("b", "d", "d")
    )
    first, second = (Box({}, None, (3, 5), (5, 1)) for _ in range(2))
    first.stride = second.size = second.stride = None
    assert forward([layout] * 2, saved=6)([first, second]) == (3, 5, 5) * 2


def test_an_output_gets_symbolic_sizes_from_the_graph_and_constant_ones_from_the_layout():
    layout = Subclass(
        type=Box, parts={"x": Plain()}, size=(None, -1, 3), stride=(None, 3, 1), metadata="m"
    )
    box, saved = forward(outputs=[layout], saved=1)(["x", 8, 9, "saved"])
    assert (box.made_of, saved) == (({"x": "x"}, "m", (8, -1, 3), (9, 3, 1)), "saved")


def test_an_output_that_has_the_stride_of_its_parts_follows_a_padded_result():
    layout = two_layout(size=(2, 3), stride=(3, 1), same_stride=True)
    padded = [torch.empty_strided((2, 3), (4, 1)) for _ in "ab"]
    assert forward(outputs=[layout])(padded)[0].stride() == (4, 1)


def test_no_local_keeps_an_input_alive():
    args = [two(2, depth=2), torch.ones(2), Collective(torch.ones(2))]
    watched = [weakref.ref(x) for x in (*args, args[0].b, args[0].b.a, args[2].elem)]

    def graph(flat):
        flat.clear()
        return [[ref() for ref in watched]]

    wrapper = forward([two_layout(two_layout()), Plain(), Plain(wait=True)], [Plain()], graph=graph)
    assert wrapper(args) == ([None] * 6,)


def test_attribute_names_stay_data():
    value = Named({name: torch.randn(2) for name in NAMES})
    layout = Subclass(type=Named, parts=dict.fromkeys(NAMES, Plain()), size=(2,), stride=(1,))
    parts = [getattr(value, name) for name in NAMES]
    check_wrapper_spec(Host("subclass"), Spec("forward", (layout,), (layout,)), [value], parts)


class Child(TwoTensor):
    pass


@pytest.mark.parametrize(
    ("depth", "value", "message"),
    [
        (1, lambda: torch.ones(2), "input 1 is a Tensor, .* exactly a TwoTensor"),
        (1, lambda: Child(two(2, depth=0), two(2, depth=0)), "input 1 is a Child"),
        (2, lambda: two(2), r"input 1\.a is a Tensor, .* exactly a TwoTensor"),
        (1, lambda: two(2, depth=2), r"input 1\.a is a TwoTensor, .* a plain Tensor"),
    ],
)
def test_a_wrong_type_is_a_clear_error(depth, value, message):
    layout = two_layout() if depth == 1 else two_layout(two_layout())
    with pytest.raises(TypeError, match=f"plugin 'subclass': {message}") as caught:
        forward([Plain(), layout])([0, value()])
    [frame] = [f for f in traceback.extract_tb(caught.tb) if f.name == "flatten_inputs"]
    assert frame.filename.startswith("<fxgraft") and frame.line.startswith("if type(")


def test_a_parameter_will_do_as_a_plain_part():
    parts = [torch.nn.Parameter(torch.ones(2)) for _ in "ab"]
    assert forward([two_layout()], saved=2)([TwoTensor(*parts)]) == tuple(parts)


def test_the_checks_hold_under_python_dash_o(site, request):
    script = f"""
        import sys
        sys.path.append({str(request.config.rootpath / "tests")!r})
        from support.subclasses import generated, two, two_layout
        from fxgraft.wrappers import Spec

        wrapper = generated(Spec("forward", (two_layout(two_layout()),)), lambda flat: flat)
        for depth in range(4):
            try:
                wrapper([two(2, depth=depth)])
            except Exception as error:
                print(__debug__, str(error).split(",")[0].split(": ")[1])
    """
    assert site.run(script, PYTHONOPTIMIZE="1").splitlines() == [
        "False input 0 is a Tensor",
        "False input 0.a is a Tensor",
        "False the graph returned too many outputs",
        "False input 0.a.a is a TwoTensor",
    ]


@pytest.mark.parametrize(("count", "word"), [(2, "few"), (4, "many")])
def test_a_wrong_number_of_outputs_is_a_clear_error(count, word):
    gradients = generated(Spec("wrap", outputs=(two_layout(), Plain())))
    for wrapper in (forward(outputs=[two_layout()], saved=1), gradients):
        with pytest.raises(RuntimeError, match=f"too {word} outputs: {count} flat .* has 3"):
            wrapper([torch.ones(2)] * count)


def test_too_few_inputs_are_a_clear_error():
    with pytest.raises(TypeError, match="takes 5 inputs, but got 4"):
        forward([Plain()] * 5)([0] * 4)


def test_an_async_collective_is_waited_on_once_and_a_plain_tensor_may_take_its_place():
    wrapper = forward([Plain(wait=True), two_layout(Plain(wait=True))], saved=3)
    tensors = tuple(torch.randn(2) for _ in range(3))
    pending = [Collective(tensor) for tensor in tensors]
    assert wrapper([pending[0], TwoTensor(*pending[1:])]) == tensors
    assert [collective.waits for collective in pending] == [1, 1, 1]
    assert wrapper([tensors[0], TwoTensor(*tensors[1:])]) == tensors


@pytest.mark.parametrize("given", [None, "still here"])
def test_a_frozen_input_is_one_none(given):
    assert forward([Frozen(), Plain()], saved=2)([given, 1]) == (None, 1)


def test_the_backward_unwrap_is_the_identity():
    saved = (two(2), 3, None)
    assert generated(Spec("unwrap"))(saved) == list(saved)
    check_wrapper_spec(Host("subclass"), Spec("unwrap"), saved)


def test_gradients_may_all_be_none():
    wrap = generated(Spec("wrap", outputs=(Plain(), two_layout(two_layout()), Plain())))
    assert wrap((None,) * 6) == (None,) * 3
    assert generated(Spec("wrap", outputs=(Plain(),) * 2))([None, None]) == (None, None)


def test_thousands_of_inputs_and_outputs():
    values = [two(2) for _ in range(2000)]
    layouts = [two_layout()] * len(values)
    results = forward(layouts, layouts)(list(values))
    assert all(y.a is x.a and y.b is x.b for x, y in zip(values, results, strict=True))
